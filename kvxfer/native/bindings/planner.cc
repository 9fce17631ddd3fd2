// The inner loops of `kvxfer.plan`. With cold caches, the dozen numpy calls
// that would do this take longer than a GPU needs to copy 64 MiB.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "bindings/bindings.h"
#include "bindings/block_counts.h"

namespace kvxfer {
namespace {

template <typename T>
T* contents(nb::bytes& fresh) {
  return reinterpret_cast<T*>(const_cast<char*>(fresh.c_str()));
}

// Walks one side's blocks without dividing.
class Cursor {
 public:
  Cursor(nb::handle table, u32 size, u32 low, u32 high)
      : size_(size), index_(low / size), row_(low % size) {
    if (table.is_none()) return;
    table_.emplace(table);
    if (table_->view().itemsize != 4 || table_->count<u32>() <= (high - 1) / size) {
      throw std::invalid_argument("a block table is too short, or not of int32");
    }
  }
  u32 block() const { return table_ ? table_->data<u32>()[index_] : 0; }
  u32 index() const { return index_; }
  u32 row() const { return table_ ? row_ : 0; }
  u32 rows_left() const { return size_ - row_; }
  void advance(u32 rows) {
    if ((row_ += rows) == size_) row_ = 0, ++index_;
  }

 private:
  std::optional<Numbers> table_;
  u32 size_, index_, row_;
};

nb::bytes segments(nb::handle src_table, nb::handle dst_table, u32 src_size, u32 dst_size,
                   bool opaque, u32 first, u32 low, u32 high, u32 count) {
  Cursor src(src_table, src_size, low, high), dst(dst_table, dst_size, low, high);
  nb::bytes result(nullptr, count * sizeof(Segment));
  Segment* const out = contents<Segment>(result);
  u32 done = 0, token = low;
  for (; token < high && done < count; ++done) {
    const u32 rows = std::min({src.rows_left(), dst.rows_left(), high - token});
    out[done] = opaque ? Segment{src.block(), 0, dst.block(), 0, 1, src.index() - first / src_size,
                                 token + rows}
                       : Segment{src.block(), src.row(),     dst.block(), dst.row(),
                                 rows,        token - first, token + rows};
    src.advance(rows), dst.advance(rows), token += rows;
  }
  if (token < high || done < count) throw std::logic_error("the segments were miscounted");
  return result;
}

// Calls `block_at(i)` for each entry, which is empty if the entry is no plain integer.
template <typename Read>
std::optional<nb::bytes> narrow_from(size_t size, u32 start, u32 stop, u64 num_blocks,
                                     Read&& block_at) {
  if (size < stop) return std::nullopt;
  nb::bytes result(nullptr, stop * sizeof(u32));
  u32* const out = contents<u32>(result);
  for (u32 i = 0; i < stop; ++i) {
    const std::optional<i64> block = block_at(i);
    if (!block || (u64(*block) >= num_blocks && i >= start)) return std::nullopt;
    out[i] = *block;
  }
  return result;
}

template <typename T>
i64 load(const Py_buffer& view, u32 index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(view.buf) + index * view.strides[0], sizeof value);
  return value;
}

// `table[:stop]` as int32, if the entries from `start` on are in range. It must be a list of ints,
// or a buffer of int32 or int64.
std::optional<nb::bytes> narrow(nb::handle table, u32 start, u32 stop, u64 num_blocks) {
  if (PyList_CheckExact(table.ptr())) {
    return narrow_from(nb::len(table), start, stop, num_blocks, [&](u32 i) -> std::optional<i64> {
      PyObject* const item = PyList_GET_ITEM(table.ptr(), i);
      int overflow = 0;
      const i64 block = PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : 0;
      if (!PyLong_CheckExact(item) || overflow) return std::nullopt;
      return block;
    });
  }
  if (!PyObject_CheckBuffer(table.ptr())) return std::nullopt;  // as throwing is slow
  std::optional<Numbers> numbers;
  try {
    numbers.emplace(table, PyBUF_RECORDS_RO);
  } catch (const nb::python_error&) {
    return std::nullopt;
  }
  const Py_buffer& view = numbers->view();
  if (view.ndim != 1 || std::strlen(view.format) != 1 || !std::strchr("ilq", *view.format)) {
    return std::nullopt;
  }
  return narrow_from(view.shape[0], start, stop, num_blocks, [&](u32 i) {
    return view.itemsize == 4 ? load<int32_t>(view, i) : load<int64_t>(view, i);
  });
}

}  // namespace

void bind_planner(nb::module_& m) {
  m.def("segments", &segments, "src_table"_a.none(), "dst_table"_a.none(), "src_size"_a,
        "dst_size"_a, "opaque"_a, "first"_a, "low"_a, "high"_a, "count"_a);
  m.def("narrow", &narrow, "table"_a.none(), "start"_a, "stop"_a, "num_blocks"_a);
  bind_block_counts(m);
}

}  // namespace kvxfer
