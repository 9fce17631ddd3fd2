// `Lock`: a recursive lock that no exception leaves held, and within which no signal handler runs.
//
// Its methods use Python's own calling convention. Python ends a daemon thread at exit by unwinding
// its stack, and that aborts the process in a frame of nanobind's.
#include <thread>
#include <utility>

#include "bindings/bindings.h"
#include "bindings/signal_pause.h"
#include "forks.h"

namespace kvxfer {
namespace {

// The GIL guards its fields.
class Lock {
 public:
  Lock() {
    if (!mutex_) throw std::bad_alloc();
  }
  Lock(const Lock&) = delete;
  ~Lock() { PyThread_free_lock(mutex_); }

  bool held() const { return depth_ && owner_ == std::this_thread::get_id(); }
  unsigned depth() const { return held() ? depth_ : 0; }

  bool enter() {
    if (birthplace.inherited()) {
      PyErr_SetString(PyExc_ValueError, Birthplace::kRefusal);
      return false;
    }
    if (held()) return ++depth_;
    SignalPause pause;
    if (!pause.begin()) return false;
    if (!PyThread_acquire_lock(mutex_, NOWAIT_LOCK)) {
      PyThreadState* const state = PyEval_SaveThread();
      PyThread_acquire_lock(mutex_, WAIT_LOCK);
      PyEval_RestoreThread(state);
    }
    owner_ = std::this_thread::get_id(), depth_ = 1, pause_ = std::move(pause);
    return true;
  }

  // Returns false if an exception is set, which may be a signal handler's.
  bool leave_to(unsigned depth) {
    if (!held() || (depth_ = depth)) return !PyErr_Occurred();
    SignalPause pause = std::exchange(pause_, {});
    PyThread_release_lock(mutex_);
    return pause.end();
  }

  const Birthplace birthplace;

 private:
  const PyThread_type_lock mutex_ = PyThread_allocate_lock();
  std::thread::id owner_;
  unsigned depth_ = 0;
  SignalPause pause_;
};

PyObject* enter(PyObject* self, PyObject*) {
  return nb::inst_ptr<Lock>(self)->enter() ? Py_NewRef(Py_None) : nullptr;
}

PyObject* leave(PyObject* self, PyObject* const*, Py_ssize_t) {
  Lock& lock = *nb::inst_ptr<Lock>(self);
  return lock.leave_to(lock.depth() - 1) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* run(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  if (!count) return PyErr_Format(PyExc_TypeError, "run needs a function");
  Lock& lock = *nb::inst_ptr<Lock>(self);
  const unsigned depth = lock.depth();
  if (!lock.enter()) return nullptr;
  PyObject* result = PyObject_Vectorcall(args[0], args + 1, count - 1, names);
  if (!lock.leave_to(depth)) Py_CLEAR(result);
  return result;
}

PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, nullptr},
    {"__exit__", PyCFunction((void*)leave), METH_FASTCALL, nullptr},
    {"run", PyCFunction((void*)run), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {},
};
PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};

}  // namespace

void bind_lock(nb::module_& m) {
  import_signals();
  nb::class_<Lock>(m, "Lock", nb::type_slots(slots))
      .def(nb::init<>())
      .def_prop_ro("held", &Lock::held)
      .def_prop_ro("inherited", [](const Lock& self) { return self.birthplace.inherited(); })
      .def("check_process", [](const Lock& self) { self.birthplace.check(); });
}

}  // namespace kvxfer
