// `BlockCounts`: a count for each block of a pool, for the books on who may touch which.
//
// With cold caches, the numpy calls that would keep those books take longer than the rest of a call
// of `expect`. Each method takes block ids as a buffer of int32, and passes over those that the
// pool lacks. The GIL guards the counts.
#include "bindings/bindings.h"

#include <cstdlib>
#include <memory>
#include <stdexcept>

namespace kvxfer {
namespace {

class BlockCounts {
 public:
  // From `calloc`, so that only the pages in use take memory.
  explicit BlockCounts(u32 size)
      : size_(size), counts_(static_cast<u32*>(std::calloc(size, sizeof(u32))), std::free) {
    if (!counts_) throw std::bad_alloc();
  }

  // Returns the first block that then counts more than once.
  std::optional<u32> add(nb::handle ids) {
    bool repeated = false;
    each(ids, [&](u32& count) { repeated |= ++count > 1; });
    return repeated ? first(ids, [](u32 count) { return count > 1; }) : std::nullopt;
  }
  void subtract(nb::handle ids) {
    each(ids, [](u32& count) { --count; });
  }
  void clear(nb::handle ids) {
    each(ids, [](u32& count) { count = 0; });
  }

  std::optional<u32> first_counted(nb::handle ids) {
    return first(ids, [](u32 count) { return count > 0; });
  }
  std::optional<u32> first_uncounted(nb::handle ids) {
    return first(ids, [](u32 count) { return count == 0; });
  }
  std::vector<u32> counted() const {
    std::vector<u32> blocks;
    for (u32 block = 0; block < size_; ++block) {
      if (counts_[block]) blocks.push_back(block);
    }
    return blocks;
  }

 private:
  template <typename Test>
  std::optional<u32> first(nb::handle ids, Test&& test) {
    const Numbers numbers(ids);
    if (numbers.view().itemsize != 4) throw std::invalid_argument("block ids must be of int32");
    const u32 *const begin = numbers.data<u32>(), *const end = begin + numbers.count<u32>();
    for (const u32* id = begin; id < end; ++id) {
      if (*id < size_ && test(counts_[*id])) return *id;
    }
    return std::nullopt;
  }

  template <typename Change>
  void each(nb::handle ids, Change&& change) {
    first(ids, [&](u32& count) { return change(count), false; });
  }

  const size_t size_;
  const std::unique_ptr<u32[], void (*)(void*)> counts_;
};

}  // namespace

void bind_block_counts(nb::module_& m) {
  nb::class_<BlockCounts>(m, "BlockCounts")
      .def(nb::init<u32>(), "num_blocks"_a)
      .def("add", &BlockCounts::add, "ids"_a)
      .def("subtract", &BlockCounts::subtract, "ids"_a)
      .def("clear", &BlockCounts::clear, "ids"_a)
      .def("first_counted", &BlockCounts::first_counted, "ids"_a)
      .def("first_uncounted", &BlockCounts::first_uncounted, "ids"_a)
      .def("counted", &BlockCounts::counted);
}

}  // namespace kvxfer
