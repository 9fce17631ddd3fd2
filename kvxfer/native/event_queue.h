// How native threads tell Python of their failures, and of the marks that a stream has passed.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "checked.h"
#include "strided_copy.h"

namespace kvxfer {

enum EventKind : int {
  kMoved,     // a job that Python has started, as a benchmark does, has ended
  kBroken,    // a path lost its peer
  kViolated,  // the peer broke the protocol
  kFailed,    // our own device or thread failed
  kPassed,    // a stream has reached a mark
};

// Ends a path. Any other exception is reported as kFailed.
struct WorkerError : std::runtime_error {
  WorkerError(EventKind kind, const std::string& what) : std::runtime_error(what), kind(kind) {}
  EventKind kind;
};

struct Event {
  EventKind kind;
  u64 channel;
  // For kMoved the job's epoch, for kPassed the token that `StreamWatcher::mark` was given, and
  // otherwise the path's number.
  u64 epoch;
  std::string text;
};

// Any thread may post or take. `fd` is readable, or about to be, whenever events are pending.
class EventQueue {
 public:
  EventQueue() : fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}
  ~EventQueue() { close(fd_); }
  int fd() const { return fd_; }

  void post(EventKind kind, u64 channel, u64 epoch, std::string text = {}) {
    std::unique_lock lock(mutex_);
    events_.push_back({kind, channel, epoch, std::move(text)});
    if (std::exchange(pending_, true)) return;
    lock.unlock();
    eventfd_write(fd_, 1);
  }

  std::vector<Event> take() {
    eventfd_t count;
    eventfd_read(fd_, &count);  // first, so that it clears no wake-up of an event that stays behind
    std::lock_guard lock(mutex_);
    pending_ = false;
    return std::exchange(events_, {});
  }

 private:
  const int fd_;
  std::mutex mutex_;
  std::vector<Event> events_;
  bool pending_ = false;
};

}  // namespace kvxfer
