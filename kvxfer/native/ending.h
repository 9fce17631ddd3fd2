// The word that tells a caller of its transfer's end, with no help from Python.
#pragma once

#include "doorbell.h"

namespace kvxfer {

class Ending : public std::enable_shared_from_this<Ending> {
 public:
  // Returns whether somebody has asked to be told.
  bool set() {
    if (!set_.exchange(true) && waiters_) doorbell_.ring_all();
    return asked_;
  }

  // Returns whether it is set already, in which case `set` may not have heard of this.
  bool ask() { return asked_ = true, set_; }

  // The end may be near, so a waiter that has gone to sleep polls again.
  void stir() {
    if (waiters_) doorbell_.ring_all();
  }

  // Returns whether it is set. It polls for `spin_ns` after a `stir`, and perhaps before it
  // sleeps. A signal ends the wait early.
  bool wait(i64 spin_ns, i64 limit_ns, bool polls_first) {
    const auto is_set = [&] { return set_.load(); };
    if (polls_first && spin_until(spin_ns, is_set)) return true;
    ++waiters_;
    const u32 seen = doorbell_.count();
    if (!set_) doorbell_.wait(seen, 0, limit_ns);
    --waiters_;
    return spin_until(doorbell_.count() == seen ? 0 : spin_ns, is_set);
  }

 private:
  Doorbell doorbell_;
  std::atomic<u32> waiters_{0};
  std::atomic<bool> set_{false}, asked_{false};
};

}  // namespace kvxfer
