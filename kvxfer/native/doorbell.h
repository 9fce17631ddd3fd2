// A wake-up call that works between threads and, in shared memory, between processes.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <memory>
#include <utility>

#include "strided_copy.h"

namespace kvxfer {

constexpr i64 kMillisecond = 1'000'000;

inline i64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 * kMillisecond + time.tv_nsec;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Polls, and returns false if it gave up: after `limit_ns`, or as the core is wanted elsewhere.
// A core that has gone to sleep takes 50 to 100 us to wake.
template <typename Done>
bool spin_until(i64 limit_ns, Done&& done) {
  constexpr i64 kDisplacedNs = 100'000;
  if (limit_ns <= 0) return done();
  for (i64 last = now_ns(), deadline = last + limit_ns; !done();) {
    sched_yield();
    const i64 now = now_ns();
    if (now > deadline || now - last > kDisplacedNs) return false;
    last = now;
  }
  return true;
}

// Memory that Python has mapped. It stays mapped as long as anything shares `data`.
struct SharedBytes {
  std::shared_ptr<char> data;
  size_t size;
};

// Read `count()`, look for work, then `wait` with that count: no ring in between is lost.
class alignas(64) Doorbell {
 public:
  u32 count() const { return count_.load(); }

  void ring() {
    count_.fetch_add(1);
    if (sleepers_.load()) futex(FUTEX_WAKE, 1, nullptr);
  }

  void ring_all() {
    count_.fetch_add(1);
    futex(FUTEX_WAKE, INT_MAX, nullptr);
  }

  // Always bounded, because another process may own half of the doorbell.
  void wait(u32 seen, i64 spin_ns, i64 limit_ns) {
    for (const i64 until = now_ns() + spin_ns; now_ns() < until; sched_yield()) {
      if (count() != seen) return;
    }
    const timespec limit{limit_ns / (1000 * kMillisecond), limit_ns % (1000 * kMillisecond)};
    sleepers_.fetch_add(1);
    futex(FUTEX_WAIT, seen, &limit);
    sleepers_.fetch_sub(1);
  }

 private:
  void futex(int op, u32 value, const timespec* limit) {
    syscall(SYS_futex, &count_, op, value, limit, nullptr, 0);
  }

  std::atomic<u32> count_{0}, sleepers_{0};
};

}  // namespace kvxfer
