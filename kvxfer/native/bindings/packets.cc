// Calls on a Unix packet socket that never wait, and so keep the GIL. Python's own would hand it
// over at each call, and raise an exception at the end of each burst.
#include <nanobind/nanobind.h>
#include <sys/socket.h>

#include <cerrno>

namespace nb = nanobind;

namespace {

constexpr size_t kLongestPacket = 32 << 10;

bool send_packet(int fd, nb::bytes data) {
  return data.size() <= kLongestPacket &&
         send(fd, data.c_str(), data.size(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

nb::object receive_packet(int fd) {
  static char buffer[kLongestPacket];  // guarded by the GIL
  ssize_t size = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT);
  // A peer that left unread messages behind: its own still follow.
  if (size < 0 && errno == ECONNRESET) size = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return nb::none();
  return nb::bytes(buffer, size < 0 ? 0 : size);
}

}  // namespace

void bind_packets(nb::module_& m) {
  m.def("send_packet", &send_packet);
  m.def("receive_packet", &receive_packet);
}
