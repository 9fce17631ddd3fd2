// `KeySet`: the keys of the prefixes that one engine holds.
//
// A Python set would take six times the memory, and the engine's garbage collector would walk it.
// Keys are the first 8 bytes of digests, so they need no hashing. The GIL guards the set.
#include "bindings/bindings.h"

#include <cstring>
#include <stdexcept>
#include <utility>

namespace kvxfer {
namespace {

// Open addressing with linear probing. 0 marks a free slot, so that key is never in the set.
class KeySet {
 public:
  explicit KeySet(size_t most) : most_(most) {}

  size_t size() const { return size_; }
  size_t nbytes() const { return slots_.size() * sizeof(u64); }
  bool has(nb::bytes name) const {
    if (name.size() < sizeof(u64)) throw std::invalid_argument("a name has at least 8 bytes");
    return slots_[place(key_at(name, 0))];
  }

  // Keys beyond the most that it may hold are left out.
  void update(nb::bytes added, nb::bytes removed) {
    if (added.size() % sizeof(u64) || removed.size() % sizeof(u64)) {
      throw std::invalid_argument("keys have 8 bytes each");
    }
    for (size_t at = 0; at < removed.size(); at += sizeof(u64)) remove(key_at(removed, at));
    // At once, as another set's keys come in the order of its slots, and would crowd a small one.
    reserve(std::min(size_ + added.size() / sizeof(u64), most_));
    for (size_t at = 0; at < added.size() && size_ < most_; at += sizeof(u64)) {
      add(key_at(added, at));
    }
  }

  nb::bytes keys() const {
    std::vector<u64> all;
    std::copy_if(slots_.begin(), slots_.end(), std::back_inserter(all),
                 [](u64 key) { return key; });
    return nb::bytes(all.data(), all.size() * sizeof(u64));
  }

 private:
  static u64 key_at(const nb::bytes& data, size_t at) {
    u64 key;
    std::memcpy(&key, data.c_str() + at, sizeof key);
    return key;
  }

  size_t wrapped(u64 slot) const { return slot & (slots_.size() - 1); }

  // The slot that has the key, or else the free one that would get it.
  size_t place(u64 key) const {
    size_t slot = wrapped(key);
    while (slots_[slot] && slots_[slot] != key) slot = wrapped(slot + 1);
    return slot;
  }

  void add(u64 key) { size_ += key != std::exchange(slots_[place(key)], key); }

  void remove(u64 key) {
    size_t gap = place(key);
    if (!slots_[gap]) return;
    // Each later key of the run moves into the gap, unless that lies before its own first slot.
    for (size_t slot = wrapped(gap + 1); slots_[slot]; slot = wrapped(slot + 1)) {
      if (wrapped(slot - slots_[slot]) >= wrapped(slot - gap)) {
        slots_[std::exchange(gap, slot)] = slots_[slot];
      }
    }
    slots_[gap] = 0, --size_;
  }

  void reserve(size_t count) {
    size_t wanted = slots_.size();
    while (4 * count > 3 * wanted) wanted *= 2;
    if (wanted == slots_.size()) return;
    size_ = 0;
    for (const u64 key : std::exchange(slots_, std::vector<u64>(wanted))) add(key);
  }

  const size_t most_;
  size_t size_ = 0;
  std::vector<u64> slots_ = std::vector<u64>(16);
};

}  // namespace

void bind_key_set(nb::module_& m) {
  nb::class_<KeySet>(m, "KeySet")
      .def(nb::init<size_t>(), "most"_a)
      .def("__len__", &KeySet::size)
      .def("__contains__", &KeySet::has, "name"_a)
      .def_prop_ro("nbytes", &KeySet::nbytes)
      .def("update", &KeySet::update, "added"_a, "removed"_a)
      .def("keys", &KeySet::keys);
}

}  // namespace kvxfer
