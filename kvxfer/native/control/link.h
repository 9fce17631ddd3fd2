// The messages of one open connection: numbered as they leave, and put in order as they come.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "protocol/msgpack.h"

namespace kvxfer {

class Messenger;
struct Port;

// Used under the messenger's lock.
//
// A message that `on_message` does not take goes to Python, and those behind it wait until Python
// has dealt with it. So both see one order. Only a ping or a renewal holds nothing up.
class Link : public std::enable_shared_from_this<Link> {
 public:
  // It waits for a first `resume`. `name` is ZMQ's for the connection, and `id` is ours.
  Link(Messenger& messenger, std::shared_ptr<Port> port, std::string name, std::string id);

  const u64 key;
  // Returns whether it took the message. It may throw Breach or msgpack::Malformed.
  std::function<bool(const msgpack::Fields&)> on_message;
  std::atomic<u64> sent{0}, received{0};

  // Never waits. If the peer is gone or has stopped reading, Python is told.
  void send(msgpack::MapWriter message);
  void deliver(std::string_view data);
  void resume();
  void close();

  // A Unix socket to the peer, which the caller keeps open until `close` or the next one. Through
  // ZMQ a message wakes an I/O thread at each end, which takes longer than a small transfer does.
  void add_unix_socket(int fd);
  bool has_unix_socket() const { return unix_ >= 0; }
  void read_unix_socket(u32 most);

 private:
  void handle(std::string_view data);
  void pass_on(int kind, std::string_view data, bool waits = true);
  bool send_packet(std::string_view data);
  void drop_unix_socket();

  Messenger& messenger_;
  const std::shared_ptr<Port> port_;
  const std::string name_, id_;
  std::deque<std::string> held_;
  std::map<u64, std::string> early_;  // have overtaken one that goes the other way
  bool waiting_ = true, closed_ = false, stuck_ = false;
  int unix_ = -1;
  bool two_ways_ = false, peer_reads_ = false;
};

}  // namespace kvxfer
