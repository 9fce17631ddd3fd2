// The messenger, with its ports and links. Each call takes its lock.
#include "control/messenger.h"

#include "bindings/casts.h"

namespace kvxfer {

using Guard = std::lock_guard<SpinningMutex>;

void bind_messenger(nb::module_& m) {
  nb::enum_<Mail::Kind>(m, "MailKind")
      .value("STRANGER", Mail::kStranger)
      .value("MESSAGE", Mail::kMessage)
      .value("MALFORMED", Mail::kMalformed)
      .value("BREACH", Mail::kBreach)
      .value("LOST", Mail::kLost)
      .value("STUCK", Mail::kStuck)
      .value("FAILED", Mail::kFailed);
  nb::class_<Mail>(m, "Mail")
      .def_ro("kind", &Mail::kind)
      .def_ro("key", &Mail::key)
      .def_ro("waits", &Mail::waits)
      .def_prop_ro("data", [](const Mail& mail) { return to_bytes(mail.data); })
      .def_prop_ro("name", [](const Mail& mail) { return to_bytes(mail.name); })
      .def_prop_ro("user", [](const Mail& mail) { return to_bytes(mail.user); })
      .def_ro("address", &Mail::address);
  nb::class_<Port>(m, "Port").def_ro("key", &Port::key);
  nb::class_<Link>(m, "Link")
      .def_ro("key", &Link::key)
      .def_prop_ro("sent", [](const Link& link) { return link.sent.load(); })
      .def_prop_ro("received", [](const Link& link) { return link.received.load(); });
  nb::class_<Messenger>(m, "Messenger")
      .def(nb::init<i64>(), "spin_ns"_a)
      .def_prop_ro("fd", &Messenger::fd)
      .def("stop", &Messenger::stop, WithoutGil())
      .def("take", [](Messenger& self) { return Guard{self.mutex}, self.take(); })
      .def(
          "add_port",
          [](Messenger& self, const std::string& extension, u64 socket, bool routes) {
            return Guard{self.mutex}, self.add_port({zmq_library(extension), socket, routes});
          },
          "extension"_a, "socket"_a, "routes"_a)
      .def(
          "remove_port",
          [](Messenger& self, Port& port) { Guard{self.mutex}, self.remove_port(port); }, "port"_a)
      .def(
          "read_port",
          [](Messenger& self, Port& port, u32 most) { Guard{self.mutex}, self.read(port, most); },
          "port"_a, "most"_a)
      .def(
          "send_to",
          [](Messenger& self, Port& port, nb::bytes name, nb::bytes data) {
            Guard{self.mutex}, self.send(port, view_of(name), view_of(data));
          },
          "port"_a, "name"_a, "data"_a)
      .def(
          "open_link",
          [](Messenger& self, Port& port, nb::bytes name, nb::bytes id) {
            Guard guard(self.mutex);
            return self.open_link(port, std::string(view_of(name)), std::string(view_of(id)));
          },
          "port"_a, "name"_a, "id"_a)
      .def(
          "send",
          [](Messenger& self, Link& link, nb::bytes map) {
            Guard{self.mutex}, link.send(msgpack::MapWriter(view_of(map)));
          },
          "link"_a, "map"_a)
      .def(
          "resume", [](Messenger& self, Link& link) { Guard{self.mutex}, link.resume(); }, "link"_a)
      .def(
          "close_link", [](Messenger& self, Link& link) { Guard{self.mutex}, link.close(); },
          "link"_a)
      .def(
          "has_unix_socket",
          [](Messenger& self, Link& link) { return Guard{self.mutex}, link.has_unix_socket(); },
          "link"_a)
      .def(
          "add_unix_socket",
          [](Messenger& self, Link& link, int fd) { Guard{self.mutex}, link.add_unix_socket(fd); },
          "link"_a, "fd"_a)
      .def(
          "read_unix_socket",
          [](Messenger& self, Link& link, u32 most) {
            Guard{self.mutex}, link.read_unix_socket(most);
          },
          "link"_a, "most"_a);
}

}  // namespace kvxfer
