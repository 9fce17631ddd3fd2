// A Python buffer, such as a numpy array, read as a row of integers.
#pragma once

#include <nanobind/nanobind.h>

#include "strided_copy.h"

namespace kvxfer {

// The buffer protocol, because an import through DLPack costs more than a small plan does.
class Numbers {
 public:
  Numbers(nanobind::handle source, int flags = PyBUF_C_CONTIGUOUS) {
    if (PyObject_GetBuffer(source.ptr(), &view_, flags)) throw nanobind::python_error();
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

}  // namespace kvxfer
