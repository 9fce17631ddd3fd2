// Lets a program's own threads see, or wait until, their daemon has written to the socket.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "checked.h"
#include "doorbell.h"

namespace kvxfer {

class SocketWatch {
 public:
  // `readable` asks the kernel at most once in `fresh_ns`, as engines call it for every transfer.
  SocketWatch(int fd, i64 fresh_ns)
      : fd_(fd),
        wake_fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")),
        fresh_ns_(fresh_ns) {}
  ~SocketWatch() { close(wake_fd_); }
  SocketWatch(const SocketWatch&) = delete;

  // The GIL guards this call.
  bool readable() {
    if (now_ns() < fresh_until_) return false;
    if (look()) return true;
    fresh_until_ = now_ns() + fresh_ns_;
    return false;
  }

  // For one thread at a time. Returns whether the socket is readable; `wake` or a signal ends it
  // too. It spins first.
  bool wait(i64 spin_ns, i64 limit_ns) {
    const i64 deadline = now_ns() + limit_ns;
    bool readable = false;
    spin_until(std::min(spin_ns, limit_ns), [&] { return (readable = look()) || woken_; });
    if (readable) return true;
    const i64 left = std::max<i64>(deadline - now_ns(), 0);
    const timespec limit{left / (1000 * kMillisecond), left % (1000 * kMillisecond)};
    pollfd entries[] = {{fd_, POLLIN, 0}, {wake_fd_, POLLIN, 0}};
    sleeping_ = true;
    if (!woken_.exchange(false)) ppoll(entries, 2, &limit, nullptr);
    sleeping_ = false;
    if (eventfd_t count; entries[1].revents) eventfd_read(wake_fd_, &count);
    return entries[0].revents;
  }

  // Forgets a `wake` that was meant for an earlier waiter.
  void reset() { woken_ = false; }
  // Ends the current `wait`, or else the next.
  void wake() {
    woken_ = true;
    if (sleeping_) eventfd_write(wake_fd_, 1);
  }

 private:
  bool look() const {
    pollfd entry{fd_, POLLIN, 0};
    return poll(&entry, 1, 0) > 0;
  }

  const int fd_, wake_fd_;
  const i64 fresh_ns_;
  i64 fresh_until_ = 0;
  std::atomic<bool> woken_{false}, sleeping_{false};
};

}  // namespace kvxfer
