// The socket between a daemon and a program. Only `wait` lets go of the GIL.
#include "local_socket.h"

#include "bindings/bindings.h"
#include "socket_watch.h"
#include "stream_watcher.h"

namespace kvxfer {
namespace {

constexpr size_t kReadBytes = 64 << 10;

bool send(LocalSocket& self, nb::bytes message) {
  return self.send({message.c_str(), message.size()});
}

void send_after(LocalSocket& self, StreamWatcher& watcher, u64 stream, nb::bytes message) {
  // This pointer owns no Python object, because the watcher drops it without the GIL.
  watcher.after(stream, [socket = self.shared_from_this(),
                         bytes = std::string(message.c_str(), message.size())] {
    return socket->send(bytes), true;
  });
}

std::optional<nb::bytes> receive(LocalSocket& self) {
  static char buffer[kReadBytes];  // guarded by the GIL
  const std::optional<size_t> size = self.receive(buffer, sizeof buffer);
  return size ? std::optional(nb::bytes(buffer, *size)) : std::nullopt;
}

// Python ends a daemon thread at exit by unwinding its stack as it takes the GIL back, and that
// aborts the process in a frame of nanobind's. So this uses Python's own calling convention.
PyObject* wait(PyObject* self, PyObject* args) {
  long long spin_ns, limit_ns;
  if (!PyArg_ParseTuple(args, "LL", &spin_ns, &limit_ns)) return nullptr;
  SocketWatch& watch = *nb::inst_ptr<SocketWatch>(self);
  PyThreadState* const state = PyEval_SaveThread();
  const bool readable = watch.wait(spin_ns, limit_ns);
  PyEval_RestoreThread(state);
  return PyBool_FromLong(readable);
}

PyMethodDef methods[] = {{"wait", wait, METH_VARARGS, nullptr}, {}};
PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};

}  // namespace

void bind_local_socket(nb::module_& m) {
  m.attr("LOCAL_READ_BYTES") = kReadBytes;
  nb::class_<LocalSocket>(m, "LocalSocket")
      .def("flush_in_background", &LocalSocket::flush_in_background)
      .def("send", &send, "message"_a)
      .def("send_after", &send_after, "watcher"_a, "stream"_a, "message"_a)
      .def("flush", &LocalSocket::flush)
      .def_prop_ro("unsent", &LocalSocket::unsent)
      .def("receive", &receive)
      .def("close", &LocalSocket::close);
  m.def("local_socket", [](int fd) { return std::make_shared<LocalSocket>(fd); }, "fd"_a);
  nb::class_<SocketWatch>(m, "SocketWatch", nb::type_slots(slots))
      .def(nb::init<int, i64>(), "fd"_a, "fresh_ns"_a)
      .def("readable", &SocketWatch::readable)
      .def("reset", &SocketWatch::reset)
      .def("wake", &SocketWatch::wake);
}

}  // namespace kvxfer
