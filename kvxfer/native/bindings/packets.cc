// Calls on a Unix packet socket that never wait, and so keep the GIL. Python's own would hand it
// over at each call, and raise an exception at the end of each burst.
#include <sys/socket.h>

#include <cerrno>

#include "bindings/bindings.h"

namespace kvxfer {
namespace {

constexpr size_t kLongestPacket = 32 << 10;

bool send_packet(int fd, nb::bytes data) {
  return data.size() <= kLongestPacket &&
         send(fd, data.c_str(), data.size(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

// Empty if no packet waits. No bytes mean that the peer has gone.
std::optional<nb::bytes> receive_packet(int fd) {
  static char buffer[kLongestPacket];  // guarded by the GIL
  ssize_t size = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT);
  // A peer that left unread messages behind: its own still follow.
  if (size < 0 && errno == ECONNRESET) size = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  return nb::bytes(buffer, size < 0 ? 0 : size);
}

}  // namespace

void bind_packets(nb::module_& m) {
  m.def("send_packet", &send_packet, "fd"_a, "data"_a);
  m.def("receive_packet", &receive_packet, "fd"_a);
}

}  // namespace kvxfer
