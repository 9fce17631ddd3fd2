// Where slices that are not written from pool to pool lie, on one side of a queue pair.
#pragma once

#include "channel.h"
#include "rdma/queue_pair.h"

namespace kvxfer {

// Host memory has a header for each direct slice in flight, and then a slot for each packed one.
// A slot is a header, followed by its bytes unless there is a `ring` in GPU memory for those.
struct Bounce {
  static constexpr u64 kHeaders = QueuePair::kReceiveDepth, kSlots = 4, kHeaderBytes = 256;

  Span host;
  std::optional<Span> ring;

  // A place for a slice: `address` is for our own copies, and `keyed` for the NICs.
  struct Place {
    u64 address;
    Keyed keyed;
  };

  static u64 host_bytes(const Channel& channel, bool has_ring) {
    const u64 packed_bytes = has_ring ? 0 : channel.tuning().packed_bytes;
    const u64 slot = packed_bytes ? (packed_bytes / kHeaderBytes + 2) * kHeaderBytes : kHeaderBytes;
    return kHeaders * kHeaderBytes + kSlots * slot;
  }
  static u64 ring_bytes(const Channel& channel) {
    const u64 lines = (channel.tuning().packed_bytes + kHeaderBytes - 1) / kHeaderBytes;
    return kSlots * lines * kHeaderBytes;
  }

  const Bounce& checked(const Channel& channel) const {
    if (host.size == host_bytes(channel, bool(ring)) &&
        (!ring || ring->size == ring_bytes(channel)))
      return *this;
    throw std::invalid_argument("a bounce buffer has the wrong size");
  }

  // `count` is that of the path's earlier slices of the same kind.
  Place header(bool packed, u64 count) const {
    constexpr u64 kFirstSlot = kHeaders * kHeaderBytes;
    return at(host, packed ? kFirstSlot + count % kSlots * ((host.size - kFirstSlot) / kSlots)
                           : count % kHeaders * kHeaderBytes);
  }
  Place bytes(u64 count) const {
    if (ring) return at(*ring, count % kSlots * (ring->size / kSlots));
    const Place slot = header(true, count);
    return {slot.address + kHeaderBytes, slot.keyed + kHeaderBytes};
  }

 private:
  static Place at(const Span& span, u64 offset) { return {span.address + offset, span.at(offset)}; }
};

}  // namespace kvxfer
