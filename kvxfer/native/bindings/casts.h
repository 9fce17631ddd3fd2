// How masks, block tables and raw bytes look in Python.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "bindings/bindings.h"
#include "protocol/layout.h"

template <>
struct nanobind::detail::type_caster<kvxfer::Mask> {
  NB_TYPE_CASTER(kvxfer::Mask, const_name("int"))

  bool from_python(handle source, uint8_t, cleanup_list*) {
    if (!PyLong_Check(source.ptr())) return false;
    const size_t size = (cast<size_t>(source.attr("bit_length")()) + 7) / 8;
    value.bytes.assign(bytes(source.attr("to_bytes")(size, "little")).c_str(), size);
    return true;
  }

  static handle from_cpp(const kvxfer::Mask& mask, rv_policy, cleanup_list*) {
    const bytes raw(mask.bytes.data(), mask.bytes.size());
    return handle(reinterpret_cast<PyObject*>(&PyLong_Type))
        .attr("from_bytes")(raw, "little")
        .release();
  }
};

namespace kvxfer {

inline nb::bytes to_bytes(std::string_view data) { return nb::bytes(data.data(), data.size()); }
inline std::string_view view_of(const nb::bytes& data) { return {data.c_str(), data.size()}; }

template <typename T>
nb::bytes to_bytes(const std::vector<T>& items) {
  return nb::bytes(items.data(), items.size() * sizeof(T));
}

// From None, or a dict of buffers of int32.
inline SharedTables copy_tables(nb::handle source) {
  if (source.is_none()) return nullptr;
  auto tables = std::make_shared<Tables>();
  for (const auto [name, table] : nb::cast<nb::dict>(source)) {
    const Numbers numbers(table);
    if (numbers.view().itemsize != sizeof(u32)) throw nb::type_error("a table is not of int32");
    const u32* const first = numbers.data<u32>();
    tables->emplace_back(nb::cast<std::string>(name),
                         std::vector<u32>(first, first + numbers.count<u32>()));
  }
  return tables;
}

}  // namespace kvxfer
