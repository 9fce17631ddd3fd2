// The thread that reads an endpoint's connections, so that no message has to wait for the GIL.
#pragma once

#include <mutex>
#include <thread>
#include <unordered_map>

#include "control/link.h"
#include "control/zmq_socket.h"
#include "doorbell.h"

namespace kvxfer {

// Its holders are quick, and a thread that slept for it would take longer than they to wake.
class SpinningMutex {
 public:
  void lock() {
    for (int i = 0; i < 400; ++i, relax()) {
      if (mutex_.try_lock()) return;
    }
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::recursive_mutex mutex_;
};

// A ZMQ socket that the messenger reads.
struct Port : std::enable_shared_from_this<Port> {
  u64 key;
  std::optional<ZmqSocket> socket;                               // none once it is removed
  std::unordered_map<std::string, std::shared_ptr<Link>> links;  // by ZMQ's name
  bool unread = false;                                           // no edge will tell of that
};

// What is left for Python.
struct Mail {
  enum Kind {
    kStranger,   // a message at a port, on a connection that is not open
    kMessage,    // a link's next
    kMalformed,  // likewise, but it does not have the declared form
    kBreach,     // `data` says how the peer has broken the protocol
    kLost,       // the numbers have a gap, or the message is of another connection
    kStuck,      // a message could not be sent
    kFailed,     // `data` names our own exception; with no `key`, the thread has ended
  } kind;
  u64 key;  // of the port or the link
  std::string data;
  bool waits = false;                     // the link waits for `resume`
  std::string name{}, address{}, user{};  // a stranger's
};

class Messenger {
 public:
  // After a transfer's message, the thread polls for `spin_ns` before it sleeps.
  explicit Messenger(i64 spin_ns);
  ~Messenger();
  void stop();  // without the lock

  // Guards the ports and links, and the handshake that they feed. The calls below need it.
  SpinningMutex mutex;

  // For Python.
  int fd() const { return alert_; }  // readable after `alert`, until `take` finds nothing
  std::shared_ptr<Port> add_port(ZmqSocket socket);
  void remove_port(Port& port);
  std::shared_ptr<Link> open_link(Port& port, const std::string& name, const std::string& id);
  void read(Port& port, u32 most);
  bool send(Port& port, std::string_view name, std::string_view data);
  std::optional<Mail> take();

  // For the handshake's owner.
  bool is_this_thread() const { return std::this_thread::get_id() == thread_id_; }
  void alert();
  void stay_awake();                // news is due
  std::function<bool()> congested;  // no more is read while it says so

  // For links.
  u64 new_key() { return ++last_key_; }
  void post(Mail mail);
  void count_waiting(i64 messages, i64 bytes) { waiting_ += messages, waiting_bytes_ += bytes; }
  void watch(int fd, u64 key, std::function<void(u32 most)> read);
  void unwatch(int fd, u64 key);

 private:
  void run();
  bool has_room() const;
  void mark_unread(Port& port);
  void kick();

  const i64 spin_ns_;
  int epoll_ = -1, alert_ = -1, kick_ = -1;
  std::unordered_map<u64, std::function<void(u32)>> readers_;  // by key
  std::vector<std::shared_ptr<Port>> unread_;
  std::deque<Mail> mail_;
  i64 waiting_ = 0, waiting_bytes_ = 0;  // messages that Python has yet to let pass
  u64 last_key_ = 0;
  i64 awake_until_ = 0;
  const Port* reading_ = nullptr;
  bool alerted_ = false, asleep_ = false, stopping_ = false;
  std::thread::id thread_id_;
  std::thread thread_;
};

}  // namespace kvxfer
