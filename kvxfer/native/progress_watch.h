// Tells channels which of their jobs have new layers in one progress table.
#pragma once

#include "worker_pool.h"

namespace kvxfer {

// It reads only the slots in those groups that the table marks as changed, so jobs whose layers do
// not come cost the others almost nothing.
class ProgressWatch {
 public:
  // The slots of its jobs must ring `doorbell`.
  ProgressWatch(std::shared_ptr<WorkerPool> pool, const ProgressTable& table, u32 doorbell,
                i64 spin_ns);
  // Only once its channels have stopped.
  void stop() { sleeper_.reset(); }
  // After `stop`: lets go of the table's memory.
  void release() { mapping_.reset(); }

  const ProgressTable& table() const { return *table_; }
  void ring() { doorbell_.ring(); }
  u64 slots_read() const { return slots_read_; }

  // Under the pool's lock.
  void add(Job& job, u32 slot);
  void remove(Job& job);

 private:
  struct Group {
    u32 number, changes;
    std::vector<Job*> jobs;
  };

  void look();
  std::vector<Group>::iterator find(u32 number);

  const std::shared_ptr<WorkerPool> pool_;
  const std::shared_ptr<const ProgressTable> table_;
  std::shared_ptr<void> mapping_;  // the table's, which workers need even if it is closed
  Doorbell& doorbell_;
  std::vector<Group> groups_;  // those that have jobs, by number
  std::atomic<u64> slots_read_{0};
  std::unique_ptr<Sleeper> sleeper_;
};

}  // namespace kvxfer
