// The workers at the two ends of a queue pair.
#pragma once

#include "channel.h"
#include "rdma/queue_pair.h"

namespace kvxfer {

// One registered range of a pool. `address` is the one that the layout map's planes use.
struct Span {
  u64 address, bytes;
  Keyed start;
};

// Each end of a worker has one registered host buffer of the same layout: a ring of headers for
// direct slices, then a ring of slots, each for a packed slice behind its header.
struct BounceBuffer {
  static constexpr u64 kHeaders = QueuePair::kReceiveDepth, kSlots = 4, kHeaderBytes = 256;
  u64 packed_bytes;

  u64 header(u64 count) const { return count % kHeaders * kHeaderBytes; }
  u64 slot(u64 count) const { return kHeaders * kHeaderBytes + count % kSlots * slot_bytes(); }
  u64 slot_bytes() const { return (packed_bytes / kHeaderBytes + 2) * kHeaderBytes; }
  u64 bytes() const { return slot(0) + kSlots * slot_bytes(); }
};

// What a sending worker may read and write. Spans are sorted and disjoint.
struct Reach {
  std::vector<Span> pool, peer_pool;
  Keyed bounce_buffer, peer_bounce_buffer;
  u32 max_write;
};

// The caller keeps the queue pair, the bounce buffer and the registrations until the worker has stopped.
std::unique_ptr<Worker> make_rdma_sending_worker(std::shared_ptr<QueuePair> queue, char* bounce_buffer,
                                             Reach reach);
std::unique_ptr<Worker> make_rdma_receiving_worker(std::shared_ptr<QueuePair> queue, char* bounce_buffer);

}  // namespace kvxfer
