// Keeps Python's signal handlers from running in the middle of a step of the protocol.
//
// Python runs a handler between any two instructions of the main thread, and a signal mask does not
// stop that, as any thread can take the signal. So each handler is swapped for one that only takes
// note. Every call needs the GIL, and returns false with a Python exception set.
#pragma once

#include <Python.h>
#include <signal.h>

#include <vector>

namespace kvxfer {

class SignalPause {
 public:
  // Does nothing on another thread than the main one, or within another pause.
  bool begin();
  // Puts the handlers back, and calls those whose signals have come. An exception that is set
  // already stays, unless a handler raises.
  bool end();

 private:
  struct Swapped {
    int number;
    PyObject* handler;
    struct sigaction action;
  };

  std::vector<Swapped> swapped_;
  bool began_ = false;
};

void import_signals();

}  // namespace kvxfer
