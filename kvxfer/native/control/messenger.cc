#include "control/messenger.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "checked.h"

namespace kvxfer {
namespace {

using Lock = std::unique_lock<SpinningMutex>;

constexpr u32 kBurst = 16;  // messages from one socket, before the others and Python get a turn
// While Python is this far behind, messages stay in the sockets, whose limits hold the peers back.
constexpr i64 kMostWaiting = 4096, kMostWaitingBytes = 64 << 20;

}  // namespace

Messenger::Messenger(i64 spin_ns) : spin_ns_(spin_ns) {
  try {
    epoll_ = checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
    alert_ = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd");
    kick_ = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd");
    epoll_event edge{EPOLLIN | EPOLLET, {}};
    checked(epoll_ctl(epoll_, EPOLL_CTL_ADD, kick_, &edge), "epoll_ctl");
    thread_ = std::thread([this] {
      try {
        run();
      } catch (const std::exception& error) {
        Lock lock(mutex);
        post({Mail::kFailed, 0, error.what()});
      }
    });
    thread_id_ = thread_.get_id();
    pthread_setname_np(thread_.native_handle(), "kvxfer-messages");
  } catch (...) {
    stop();
    throw;
  }
}

Messenger::~Messenger() { stop(); }

void Messenger::stop() {
  Lock lock(mutex);
  if (std::exchange(stopping_, true)) return;
  kick();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  lock.lock();
  readers_.clear(), unread_.clear(), mail_.clear();
  for (int* fd : {&epoll_, &alert_, &kick_}) close(std::exchange(*fd, -1));
}

void Messenger::run() {
  epoll_event events[32];
  for (int count = 0;;) {
    for (int i = 0; i < count; ++i) {
      Lock lock(mutex);
      asleep_ = false;
      const auto found = readers_.find(events[i].data.u64);
      // A copy, as it may remove itself.
      if (found != readers_.end() && has_room()) std::function(found->second)(kBurst);
    }
    Lock lock(mutex);
    asleep_ = false;
    if (stopping_) return;
    if (!has_room()) {
      lock.unlock();
      count = 0, usleep(1000);
      continue;
    }
    for (const auto& port : std::exchange(unread_, {})) port->unread = false, read(*port, kBurst);
    const i64 spin_ns = awake_until_ - now_ns();
    const auto wait = [&](int limit_ms) {
      return count = epoll_wait(epoll_, events, std::size(events), limit_ms);
    };
    if (!unread_.empty() || spin_ns <= 0) {
      const bool sleeps = asleep_ = unread_.empty();
      lock.unlock();
      if (wait(sleeps ? -1 : 0) < 0 && errno != EINTR) checked(count, "epoll_wait");
      continue;
    }
    const i64 until = awake_until_;
    lock.unlock();
    if (spin_until(spin_ns, [&] { return wait(0) > 0; })) continue;
    lock.lock();
    if (awake_until_ == until) awake_until_ = 0;  // perhaps the core is wanted elsewhere
  }
}

bool Messenger::has_room() const {
  return waiting_ < kMostWaiting && waiting_bytes_ < kMostWaitingBytes &&
         !(congested && congested());
}

void Messenger::kick() { eventfd_write(kick_, 1); }

void Messenger::stay_awake() {
  if (!spin_ns_) return;
  awake_until_ = now_ns() + spin_ns_;
  if (std::exchange(asleep_, false)) kick();
}

void Messenger::watch(int fd, u64 key, std::function<void(u32)> read) {
  epoll_event event{EPOLLIN, {}};
  event.data.u64 = key;
  checked(epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
  readers_[key] = std::move(read);
}

void Messenger::unwatch(int fd, u64 key) {
  epoll_ctl(epoll_, EPOLL_CTL_DEL, fd, nullptr);
  readers_.erase(key);
}

std::shared_ptr<Port> Messenger::add_port(ZmqSocket socket) {
  const auto port = std::make_shared<Port>();
  port->key = new_key();
  port->socket.emplace(socket);
  watch(socket.fd(), port->key, [this, port](u32 most) { read(*port, most); });
  mark_unread(*port);
  return port;
}

void Messenger::remove_port(Port& port) {
  if (!port.socket) return;
  while (!port.links.empty()) std::shared_ptr(port.links.begin()->second)->close();
  unwatch(port.socket->fd(), port.key);
  port.socket.reset();
}

void Messenger::mark_unread(Port& port) {
  if (std::exchange(port.unread, true)) return;
  unread_.push_back(port.shared_from_this());
  if (!is_this_thread()) kick();
}

std::shared_ptr<Link> Messenger::open_link(Port& port, const std::string& name,
                                           const std::string& id) {
  const auto link = port.links[name] =
      std::make_shared<Link>(*this, port.shared_from_this(), name, id);
  for (auto mail = mail_.begin(); mail != mail_.end();) {  // what came behind the hello
    if (mail->key != port.key || mail->name != name) {
      ++mail;
      continue;
    }
    link->deliver(mail->data);
    count_waiting(-1, -i64(mail->data.size()));
    mail = mail_.erase(mail);
  }
  return link;
}

void Messenger::read(Port& port, u32 most) {
  if (!port.socket) return;
  ZmqFrame frame(port.socket->library());
  std::string name;
  for (reading_ = &port; most && port.socket->receive(name, frame); --most) {
    if (const auto found = port.links.find(name); found != port.links.end()) {
      found->second->deliver(frame.data());
    } else {
      post({Mail::kStranger, port.key, std::string(frame.data()), false, name,
            frame.property("Peer-Address"), frame.property("User-Id")});
    }
  }
  reading_ = nullptr;
  if (!most) mark_unread(port);
}

bool Messenger::send(Port& port, std::string_view name, std::string_view data) {
  if (!port.socket || stopping_) return false;
  const bool sent = port.socket->send(name, data);
  if (reading_ != &port && port.socket->readable()) mark_unread(port);
  return sent;
}

void Messenger::post(Mail mail) {
  count_waiting(1, mail.data.size());
  mail_.push_back(std::move(mail));
  alert();
}

void Messenger::alert() {
  if (!std::exchange(alerted_, true)) eventfd_write(alert_, 1);
}

std::optional<Mail> Messenger::take() {
  if (mail_.empty()) {
    eventfd_t count;
    if (std::exchange(alerted_, false)) eventfd_read(alert_, &count);
    return std::nullopt;
  }
  Mail mail = std::move(mail_.front());
  mail_.pop_front();
  count_waiting(-1, -i64(mail.data.size()));
  return mail;
}

}  // namespace kvxfer
