#include "control/link.h"

#include <sys/socket.h>

#include <climits>

#include "control/messenger.h"
#include "protocol/layout.h"

namespace kvxfer {
namespace {

constexpr size_t kLongestPacket = 32 << 10;
constexpr u64 kMostEarly = 1 << 17;  // as many as a peer may queue

}  // namespace

Link::Link(Messenger& messenger, std::shared_ptr<Port> port, std::string name, std::string id)
    : key(messenger.new_key()),
      messenger_(messenger),
      port_(std::move(port)),
      name_(std::move(name)),
      id_(std::move(id)) {}

void Link::send(msgpack::MapWriter message) {
  if (closed_) return;
  const std::string_view data = message.key("link").bytes(id_).key("n").count(sent + 1).finish();
  ++sent;
  if ((peer_reads_ && send_packet(data)) || messenger_.send(*port_, name_, data)) return;
  if (!std::exchange(stuck_, true)) pass_on(Mail::kStuck, {}, false);
}

void Link::deliver(std::string_view data) {
  if (closed_) return;
  if (waiting_) return messenger_.count_waiting(1, held_.emplace_back(data).size());
  handle(data);
  if (!waiting_ && !early_.empty()) resume();
}

void Link::resume() {
  for (waiting_ = false; !waiting_ && !closed_;) {
    if (const auto next = early_.extract(received + 1)) {
      handle(next.mapped());
    } else if (!held_.empty()) {
      const std::string data = std::move(held_.front());
      held_.pop_front();
      messenger_.count_waiting(-1, -i64(data.size()));
      handle(data);
    } else {
      return;
    }
  }
}

void Link::handle(std::string_view data) {
  try {
    const msgpack::Fields message{msgpack::Value(data)};
    const std::string_view type = message["type"].text();
    const auto link = message.find("link"), number = message.find("n");
    const u64 n = number ? number->count(0, LLONG_MAX) : 0;
    if (two_ways_ && n > received + 1 && n - received <= kMostEarly) return void(early_[n] = data);
    const bool in_order = ++received == n && link && link->bytes() == id_;
    if (!in_order && type != "bye") return pass_on(Mail::kLost, {});
    if (type == "ping" || (on_message && on_message(message))) return;
    pass_on(Mail::kMessage, data, type != "renew");
  } catch (const msgpack::Malformed&) {
    pass_on(Mail::kMalformed, data);
  } catch (const Breach& breach) {
    pass_on(Mail::kBreach, breach.what());
  } catch (const std::exception& error) {
    pass_on(Mail::kFailed, error.what());
  }
}

void Link::pass_on(int kind, std::string_view data, bool waits) {
  waiting_ |= waits;
  messenger_.post({Mail::Kind(kind), key, std::string(data), waits});
}

void Link::close() {
  if (std::exchange(closed_, true)) return;
  drop_unix_socket();
  for (const std::string& data : held_) messenger_.count_waiting(-1, -i64(data.size()));
  held_.clear(), early_.clear();
  port_->links.erase(name_);
}

// Each end first writes one byte, to say that it reads.
void Link::add_unix_socket(int fd) {
  messenger_.watch(fd, key, [this](u32 most) { read_unix_socket(most); });
  unix_ = fd, two_ways_ = true;
  send_packet(".");
}

bool Link::send_packet(std::string_view data) {
  return data.size() <= kLongestPacket &&
         ::send(unix_, data.data(), data.size(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

void Link::read_unix_socket(u32 most) {
  char packet[kLongestPacket];
  while (most-- && unix_ >= 0) {
    const ssize_t size = recv(unix_, packet, sizeof packet, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return;
    // After a reset, a peer that left our messages unread may still have some of its own to give.
    if (size < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
    if (size <= 0) return drop_unix_socket();  // ZMQ tells whether the connection has ended
    if (std::exchange(peer_reads_, true)) deliver({packet, size_t(size)});
  }
}

void Link::drop_unix_socket() {
  if (unix_ >= 0) messenger_.unwatch(std::exchange(unix_, -1), key);
  peer_reads_ = false;
}

}  // namespace kvxfer
