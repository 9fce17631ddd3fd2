#include "bindings/signal_pause.h"

#include <bitset>
#include <optional>

#include "bindings/bindings.h"
#include "bindings/raised.h"
#include "forks.h"

namespace kvxfer {
namespace {

PyObject *get_handler, *set_handler, *note_taker, *numbers[NSIG];
PyObject* handlers[NSIG];  // the program's, as last swapped
std::bitset<NSIG> noted;
thread_local bool paused = false;

PyObject* call_handler(int number) {
  PyObject* const frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
  PyObject* const handler = Py_NewRef(handlers[number]);
  PyObject* const result =
      PyObject_CallFunctionObjArgs(handler, numbers[number], frame ? frame : Py_None, nullptr);
  Py_DECREF(handler);
  return result;
}

PyObject* take_note(PyObject*, PyObject* const* args, Py_ssize_t count) {
  const long number = count ? PyLong_AsLong(args[0]) : 0;
  if (number < 1 || number >= NSIG || !handlers[number]) return PyErr_BadArgument(), nullptr;
  // It can outlast its pause, as in a child that another thread has forked meanwhile.
  if (!paused) return call_handler(number);
  noted.set(number);
  Py_RETURN_NONE;
}

bool runs_handlers() {
  thread_local std::optional<unsigned> asked_at;
  thread_local bool answer;
  if (asked_at != fork_depth) {
    // No thread may set None, but only the one that runs handlers gets as far as the TypeError.
    PyObject_CallFunctionObjArgs(set_handler, numbers[SIGINT], Py_None, nullptr);
    answer = PyErr_ExceptionMatches(PyExc_TypeError);
    asked_at = fork_depth;
    PyErr_Clear();
  }
  return answer;
}

PyObject* handler_of(int number) {  // borrowed from Python's table
  PyObject* handler = PyObject_CallOneArg(get_handler, numbers[number]);
  Py_XDECREF(handler);
  return handler;
}

// Returns the former handler. `signal.signal` also sets the process's action, so `action` is put
// back where it differs: after `signal.siginterrupt`, or under a native library's own handler.
PyObject* swap(int number, PyObject* handler, const struct sigaction& action) {
  static std::optional<struct sigaction> pythons;
  PyObject* former = PyObject_CallFunctionObjArgs(set_handler, numbers[number], handler, nullptr);
  if (!former || !PyCallable_Check(former) || !PyCallable_Check(handler)) return former;
  if (!pythons) sigaction(number, nullptr, &pythons.emplace());
  if (action.sa_handler != pythons->sa_handler || action.sa_flags != pythons->sa_flags) {
    sigaction(number, &action, nullptr);
  }
  return former;
}

}  // namespace

void import_signals() {
  // `signal` wraps these in conversions to enums, which take many times as long.
  const nb::object module = nb::module_::import_("_signal");
  get_handler = nb::object(module.attr("getsignal")).release().ptr();
  set_handler = nb::object(module.attr("signal")).release().ptr();
  static PyMethodDef method{"take_note", PyCFunction((void*)take_note), METH_FASTCALL, nullptr};
  note_taker = PyCFunction_New(&method, nullptr);
  for (int number = 1; number < NSIG; ++number) numbers[number] = PyLong_FromLong(number);
}

bool SignalPause::begin() {
  if (paused || !runs_handlers()) return true;
  for (int number = 1; number < NSIG; ++number) {
    PyObject* const handler = handler_of(number);
    if (!handler) return end();
    if (handler == note_taker || !PyCallable_Check(handler)) continue;
    Swapped each{number, nullptr, {}};
    sigaction(number, nullptr, &each.action);
    Py_XSETREF(handlers[number], Py_NewRef(handler));
    // This runs the handlers that are due and not swapped yet, and they may raise.
    if (!(each.handler = swap(number, note_taker, each.action))) return end();
    swapped_.push_back(each);
  }
  return paused = began_ = true;
}

bool SignalPause::end() {
  std::bitset<NSIG> due;
  if (began_) paused = began_ = false, std::swap(due, noted);
  if (swapped_.empty() && due.none()) return !PyErr_Occurred();
  Raised raised;
  raised.take();
  for (const Swapped& each : swapped_) {
    // A handler that is due runs first, and if it raises, nothing is swapped.
    for (int tries = 0; tries < NSIG && handler_of(each.number) == note_taker; ++tries) {
      Py_XDECREF(swap(each.number, each.handler, each.action));
      raised.take();
    }
    Py_DECREF(each.handler);
  }
  swapped_.clear();
  for (int number = 1; number < NSIG && due.any(); ++number) {
    if (!due[number]) continue;
    Py_XDECREF(call_handler(number));
    raised.take();
  }
  return !raised.raise();
}

}  // namespace kvxfer
