// The order in which one channel serves the jobs that have a slice ready.
#pragma once

#include <set>
#include <tuple>

#include "job.h"

namespace kvxfer {

// Higher priorities go first, and among equals the job with the least left to move, so that a short
// one passes a long one. One turn in `patience` goes to the job that has waited longest instead.
class JobQueue {
 public:
  explicit JobQueue(u32 patience) : patience_(patience) {}

  bool empty() const { return ranked_.empty(); }
  i64 priority() const { return (*ranked_.begin())->priority; }

  // A job's priority and `untaken` must not change while it is queued.
  void add(Job& job) {
    if (job.queued) return;
    job.queued = waiting_.insert(waiting_.end(), &job);
    ranked_.insert(&job);
  }

  void remove(Job& job) {
    if (!job.queued) return;
    ranked_.erase(&job);
    waiting_.erase(*job.queued);
    job.queued.reset();
  }

  Job& pop() {
    const bool ranked = !patience_ || ++turns_ % patience_;
    Job& job = ranked ? **ranked_.begin() : *waiting_.front();
    remove(job);
    return job;
  }

 private:
  struct Before {
    bool operator()(const Job* a, const Job* b) const {
      return std::tie(b->priority, a->untaken, a->epoch) <
             std::tie(a->priority, b->untaken, b->epoch);
    }
  };

  const u32 patience_;
  u64 turns_ = 0;
  std::set<Job*, Before> ranked_;
  std::list<Job*> waiting_;
};

}  // namespace kvxfer
