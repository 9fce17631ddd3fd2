// Where a sender shows, in shared memory, how far each layer of each transfer is computed.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "doorbell.h"

namespace kvxfer {

constexpr u32 kDoorbells = 2560;  // one for each channel, and one for our own workers
// Behind the doorbells lie 64 bytes for Python, and then a count of changes for each group of
// slots. The first release's table ends before those counts.
constexpr u32 kGroups = 512, kGroupSlots = 64;
constexpr size_t kChangesAt = (kDoorbells + 1) * sizeof(Doorbell);
constexpr size_t kDoorbellsBytes = kChangesAt + kGroups * sizeof(u32);

// One transfer's entry.
struct alignas(64) Slot {
  // Changes when the sender stops holding the source. A reader that finds it unchanged after its
  // last read has thereby the sender's confirmation.
  std::atomic<u64> generation;
  std::atomic<u32> publications;
  // The low half of the last generation whose publisher counts its changes. An attached program of
  // the first release does not, and leaves this alone.
  std::atomic<u32> counted;
  std::atomic<u64> listeners[kDoorbells / 64];  // the doorbells to ring, as bits

  // Tokens computed, for each of the sender's layers.
  std::atomic<u32>* watermarks() { return reinterpret_cast<std::atomic<u32>*>(this + 1); }
};

// A view of memory that Python maps. Peers map the slots read-only and the doorbells writable.
class ProgressTable : public std::enable_shared_from_this<ProgressTable> {
 public:
  ProgressTable(SharedBytes slots, SharedBytes doorbells, u32 num_layers)
      : mapping_(std::make_shared<std::pair<SharedBytes, SharedBytes>>(slots, doorbells)),
        slots_(slots.data.get()),
        doorbells_(doorbells.data.get()),
        changes_(doorbells.size < kDoorbellsBytes ? nullptr : doorbells_ + kChangesAt),
        num_slots_(slots.size / slot_bytes(num_layers)),
        num_layers_(num_layers) {
    if (doorbells.size < kDoorbells * sizeof(Doorbell)) {
      throw std::invalid_argument("the progress table has too few doorbells");
    }
  }

  const std::shared_ptr<void>& mapping() const { return mapping_; }
  bool is_open() const { return bool(mapping_); }
  // Lets go of the mapping. From then on `revoke`, `subscribe` and a publisher do nothing.
  void close() {
    std::lock_guard lock(mutex);
    mapping_.reset();
  }

  static size_t slot_bytes(u32 num_layers) {
    return sizeof(Slot) + (4 * num_layers + 63) / 64 * 64;
  }
  u32 num_layers() const { return num_layers_; }

  Slot& slot(u32 index) const {
    if (index >= num_slots_) throw std::invalid_argument("no such slot");
    return *reinterpret_cast<Slot*>(slots_ + index * slot_bytes(num_layers_));
  }

  Doorbell& doorbell(u32 index) const {
    if (index >= kDoorbells) throw std::invalid_argument("no such doorbell");
    return reinterpret_cast<Doorbell*>(doorbells_)[index];
  }

  static u32 group_of(u32 slot) { return slot / kGroupSlots % kGroups; }
  // By group. Each grows after a slot's `publications`, and before the ring. May be null.
  std::atomic<u32>* changes() const { return reinterpret_cast<std::atomic<u32>*>(changes_); }

  u64 reset(u32 index) const {
    Slot& entry = slot(index);
    const u64 generation = entry.generation.fetch_add(1) + 1;
    entry.counted = generation;
    for (auto& bits : entry.listeners) bits.store(0, std::memory_order_relaxed);
    for (u32 i = 0; i < num_layers_; ++i) entry.watermarks()[i].store(0, std::memory_order_relaxed);
    return generation;
  }

  void revoke(u32 index) const {
    if (is_open()) slot(index).generation.fetch_add(1);
  }

  void subscribe(u32 index, u32 doorbell_index) const {
    doorbell(doorbell_index);
    if (is_open()) slot(index).listeners[doorbell_index / 64].fetch_or(1ull << doorbell_index % 64);
  }

  void ring(const u64 (&listeners)[kDoorbells / 64]) const {
    for (u32 word = 0; word < kDoorbells / 64; ++word) {
      for (u64 bits = listeners[word]; bits; bits &= bits - 1) {
        doorbell(64 * word + __builtin_ctzll(bits)).ring();
      }
    }
  }

  std::mutex mutex;  // orders publishing against the closing of a slot, or of the table

 private:
  std::shared_ptr<void> mapping_;
  char *slots_, *doorbells_, *changes_;
  u32 num_slots_, num_layers_;
};

}  // namespace kvxfer
