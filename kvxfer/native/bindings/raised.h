#pragma once

#include <Python.h>

namespace kvxfer {

// Holds Python's exceptions back. The latest is kept, with the earlier ones as its context.
class Raised {
 public:
  void take() {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!type) return;
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    if (error_ == value) Py_DECREF(error_);
    if (error_ && error_ != value) PyException_SetContext(value, error_);
    error_ = value;
  }

  bool raise() {
    if (error_) PyErr_Restore(PyObject_Type(error_), error_, PyException_GetTraceback(error_));
    return error_;
  }

 private:
  PyObject* error_ = nullptr;
};

}  // namespace kvxfer
