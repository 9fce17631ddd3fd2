// A transfer's `__enter__` and `__exit__`. Python can run a signal handler as one of its own
// functions begins, before any `try`, so only native ones cannot be skipped by a Ctrl-C.
#include "bindings/bindings.h"
#include "bindings/raised.h"

namespace kvxfer {
namespace {

PyObject* enter(PyObject*, PyObject* self) { return Py_NewRef(self); }

PyObject* leave(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!count) return PyErr_BadArgument(), nullptr;
  Raised raised;
  PyObject* is_safe;
  while (!(is_safe = PyObject_CallMethod(args[0], "_make_safe", nullptr))) {
    if (PyErr_ExceptionMatches(PyExc_RecursionError)) break;
    raised.take();
  }
  if (is_safe == Py_False) PyErr_SetString(PyExc_RuntimeError, "it cannot be waited for here");
  Py_XDECREF(is_safe);
  raised.take();
  return raised.raise() ? nullptr : Py_NewRef(Py_None);
}

nb::object as_method(PyMethodDef& definition) {
  const nb::object function = nb::steal(PyCFunction_New(&definition, nullptr));
  return nb::steal(PyInstanceMethod_New(function.ptr()));
}

}  // namespace

void bind_with_block(nb::module_& m) {
  m.def("with_block_methods", [] {
    static PyMethodDef enters{"__enter__", enter, METH_O, nullptr};
    static PyMethodDef leaves{"__exit__", PyCFunction((void*)leave), METH_FASTCALL, nullptr};
    return std::make_tuple(as_method(enters), as_method(leaves));
  });
}

}  // namespace kvxfer
