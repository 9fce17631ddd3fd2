// What the bindings share. `scripts/build-native` generates `_core.pyi` from them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "doorbell.h"

namespace kvxfer {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_channel(nb::module_& m);
void bind_handshake(nb::module_& m);
void bind_key_set(nb::module_& m);
void bind_layout(nb::module_& m);
void bind_block_counts(nb::module_& m);
void bind_local_socket(nb::module_& m);
void bind_lock(nb::module_& m);
void bind_messenger(nb::module_& m);
void bind_planner(nb::module_& m);
void bind_rdma(nb::module_& m);
void bind_states(nb::module_& m);
void bind_with_block(nb::module_& m);
void bind_workers(nb::module_& m);

// A Python buffer, such as a numpy array, read as a row of numbers. An import through DLPack would
// cost more than a small plan does.
class Numbers {
 public:
  Numbers(nb::handle source, int flags = PyBUF_C_CONTIGUOUS) {
    if (PyObject_GetBuffer(source.ptr(), &view_, flags)) throw nb::python_error();
  }
  ~Numbers() { PyBuffer_Release(&view_); }
  Numbers(const Numbers&) = delete;

  const Py_buffer& view() const { return view_; }
  template <typename T>
  const T* data() const {
    return static_cast<const T*>(view_.buf);
  }
  template <typename T>
  size_t count() const {
    return view_.len / sizeof(T);
  }

 private:
  Py_buffer view_;
};

// A native thread may be the last user, and it must not wait for the GIL.
inline SharedBytes hold(nb::handle mapping, int flags) {
  Numbers* const held = new Numbers(mapping, flags);
  const auto let_go = [held](char*) {
    const auto release = [](void* each) { return delete static_cast<Numbers*>(each), 0; };
    PyGILState_Check() ? release(held) : Py_AddPendingCall(release, held);
  };
  return {{static_cast<char*>(held->view().buf), let_go}, held->count<char>()};
}

}  // namespace kvxfer
