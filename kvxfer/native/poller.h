// Short busy waits without the GIL, for the control thread and for callers of `wait`.
// A core that has gone to sleep takes 50 to 100 us to wake, and a transfer would pay that five
// times.
#pragma once

#include <poll.h>
#include <sched.h>

#include "doorbell.h"

namespace kvxfer {

// Each call returns false if it gave up: at its deadline, or because the core is wanted elsewhere.
class Poller {
 public:
  // For the control thread, which has let go of the GIL: until its loop has something to do.
  bool until_readable(int fd, i64 deadline_ns) {
    next_round();
    pollfd entry{fd, POLLIN, 0};
    return spin(deadline_ns, [&] { return poll(&entry, 1, 0) != 0; });
  }

  // For a waiter: until the control thread has next done some work, and left the GIL free.
  void next_round() { ++rounds_; }
  u32 rounds() const { return rounds_; }
  bool until_next_round(u32 seen, i64 deadline_ns) const {
    return spin(deadline_ns, [&] { return rounds_ != seen; });
  }

 private:
  static constexpr i64 kDisplacedNs = 100'000;

  template <typename Done>
  static bool spin(i64 deadline_ns, Done&& done) {
    for (i64 last = now_ns(); !done();) {
      sched_yield();
      const i64 now = now_ns();
      if (now > deadline_ns || now - last > kDisplacedNs) return false;
      last = now;
    }
    return true;
  }

  std::atomic<u32> rounds_{0};
};

}  // namespace kvxfer
