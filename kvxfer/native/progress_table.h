// Where a sender shows, in shared memory, how far each layer of each transfer is computed.
#pragma once

#include <atomic>
#include <stdexcept>

#include "doorbell.h"

namespace kvxfer {

constexpr u32 kBells = 2560;  // two for each peer, and some for channels being replaced

// One transfer's entry.
struct alignas(64) Slot {
  // Changes when the sender stops holding the source. A reader that finds it unchanged after its
  // last read has thereby the sender's confirmation.
  std::atomic<u64> generation;
  std::atomic<u32> announcements;
  std::atomic<u64> listeners[kBells / 64];  // the bells to ring, as bits

  // Tokens computed, for each of the sender's layers.
  std::atomic<u32>* levels() { return reinterpret_cast<std::atomic<u32>*>(this + 1); }
};

// A view of memory that Python maps. Peers map the slots read-only and the bells writable.
class ProgressTable {
 public:
  ProgressTable(u64 slots, u64 bells, u32 num_slots, u32 num_layers)
      : slots_(slots), bells_(bells), num_slots_(num_slots), num_layers_(num_layers) {}

  static size_t slot_bytes(u32 num_layers) {
    return sizeof(Slot) + (4 * num_layers + 63) / 64 * 64;
  }
  u32 num_layers() const { return num_layers_; }

  Slot& slot(u32 index) const {
    if (index >= num_slots_) throw std::invalid_argument("no such slot");
    return *reinterpret_cast<Slot*>(slots_ + index * slot_bytes(num_layers_));
  }

  Bell& bell(u32 index) const {
    if (index >= kBells) throw std::invalid_argument("no such bell");
    return reinterpret_cast<Bell*>(bells_)[index];
  }

  u64 open(u32 index) const {
    Slot& entry = slot(index);
    const u64 generation = entry.generation.fetch_add(1) + 1;
    for (auto& bits : entry.listeners) bits.store(0, std::memory_order_relaxed);
    for (u32 i = 0; i < num_layers_; ++i) entry.levels()[i].store(0, std::memory_order_relaxed);
    return generation;
  }

  void revoke(u32 index) const { slot(index).generation.fetch_add(1); }

  void subscribe(u32 index, u32 bell_index) const {
    bell(bell_index);
    slot(index).listeners[bell_index / 64].fetch_or(1ull << bell_index % 64);
  }

  void ring(const u64 (&listeners)[kBells / 64]) const {
    for (u32 word = 0; word < kBells / 64; ++word) {
      for (u64 bits = listeners[word]; bits; bits &= bits - 1) {
        bell(64 * word + __builtin_ctzll(bits)).ring();
      }
    }
  }

 private:
  u64 slots_, bells_;
  u32 num_slots_, num_layers_;
};

}  // namespace kvxfer
