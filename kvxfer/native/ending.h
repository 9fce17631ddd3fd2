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

  // Returns whether it is set. A signal ends the wait early.
  bool wait(i64 spin_ns, i64 limit_ns) {
    if (spin_until(std::min(spin_ns, limit_ns), [&] { return set_.load(); })) return true;
    ++waiters_;
    if (const u32 seen = doorbell_.count(); !set_) doorbell_.wait(seen, 0, limit_ns);
    --waiters_;
    return set_;
  }

 private:
  Doorbell doorbell_;
  std::atomic<u32> waiters_{0};
  std::atomic<bool> set_{false}, asked_{false};
};

}  // namespace kvxfer
