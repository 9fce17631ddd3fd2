// How native threads tell Python what has ended.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <tuple>
#include <vector>

#include "strided_copy.h"

namespace kvxfer {

// Mirrored by `kvxfer.native.EventKind`.
enum EventKind : int {
  kMoved,     // a job moved all of its bytes
  kStopped,   // a cancelled job touches the pool no more
  kRevoked,   // the sender no longer held the source after our last read
  kBroken,    // a worker lost its peer
  kViolated,  // the peer broke the protocol
  kFailed,    // our own device or thread failed
  kPassed,    // a stream has reached a gate
};

// Ends a worker. Any other exception is reported as kFailed.
struct WorkerError : std::runtime_error {
  WorkerError(EventKind kind, const std::string& what) : std::runtime_error(what), kind(kind) {}
  EventKind kind;
};

class EventQueue {
 public:
  using Entry = std::tuple<int, u64, u64, std::string>;  // event, channel, epoch, text

  EventQueue() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~EventQueue() { close(fd_); }
  int fd() const { return fd_; }

  void post(EventKind kind, u64 channel, u64 epoch, std::string text = {}) {
    std::unique_lock lock(mutex_);
    entries_.emplace_back(kind, channel, epoch, std::move(text));
    if (entries_.size() > 1) return;
    lock.unlock();
    eventfd_write(fd_, 1);
  }

  std::vector<Entry> take() {
    eventfd_t count;
    eventfd_read(fd_, &count);
    std::vector<Entry> taken;
    std::lock_guard lock(mutex_);
    taken.swap(entries_);
    return taken;
  }

 private:
  const int fd_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace kvxfer
