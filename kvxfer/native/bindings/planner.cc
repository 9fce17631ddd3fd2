// The inner loops of `kvxfer.plan`. With cold caches, the dozen numpy calls
// that would do this take longer than a GPU needs to copy 64 MiB.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "bindings/bindings.h"

namespace kvxfer {
namespace {

template <typename T>
T* contents(nb::bytes& fresh) {
  return reinterpret_cast<T*>(const_cast<char*>(fresh.c_str()));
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
  m.def("narrow", &narrow, "table"_a.none(), "start"_a, "stop"_a, "num_blocks"_a);
}

}  // namespace kvxfer
