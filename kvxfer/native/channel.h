// One side of the data path between a sender and a receiver: its jobs, and the paths that they
// take.
#pragma once

#include "job_queue.h"
#include "progress_watch.h"
#include "slicer.h"

namespace kvxfer {

class Channel {
 public:
  // With a `watch`, paths are given slices as its table publishes them; without, they `claim` the
  // peer's frames.
  Channel(u64 id, Slicer slicer, bool checksum, std::shared_ptr<WorkerPool> pool,
          std::shared_ptr<ProgressWatch> watch);
  ~Channel() { stop(); }
  Channel(const Channel&) = delete;

  // Paths are numbered as they are added. One thread at a time may add one, and none of these
  // three may run beside `stop`.
  void add(std::unique_ptr<Path> path);
  // The path gets no more turns, but keeps its slices. Returns its `taken`.
  u64 retire(u32 number);
  // After `retire`: other paths send the slices that the receiver has not `taken` from this one.
  void remove(u32 number, u64 taken);
  // `totals` has each overlap's number of segments; `layer` is an index into the layers, or -1 for
  // all.
  std::shared_ptr<Job> start(u64 epoch, const std::vector<u32>& totals, u32 slot, u64 generation,
                             int layer, i64 priority, decltype(Job::on_end) on_end);
  // One thread at a time. If it `may_copy`, a small job may move and end on this one.
  void append(u64 epoch, u32 overlap, const Segment* segments, u32 count, bool may_copy);
  // Returns the job if it has stopped, in place of its `on_end`. Otherwise that is called, or was.
  std::shared_ptr<Job> cancel(u64 epoch);
  void stop();  // returns when nothing of it touches the pool
  // After `stop`: lets go of the paths' buffers. The calls above remain harmless.
  void free_paths();
  std::vector<Counters> counters();  // of each path, in the order in which they were added

  // For paths.
  u64 id() const { return id_; }
  bool sending() const { return slicer_.sending(); }
  const Tuning& tuning() const { return slicer_.tuning(); }
  const WorkerPool& pool() const { return *pool_; }
  const std::shared_ptr<Device>& device() const { return pool_->device(); }
  // Checks a peer's frame, and throws kViolated unless it names bytes that are granted and have not
  // come yet. Empty if the job has ended: the frame's bytes, at most a slice's, are to be dropped.
  std::optional<Slice> claim(const Frame& frame);
  // Each slice ends in one of these, once this endpoint touches its part of the pool no more.
  void finish(Slice& slice, Path& path, Copier& copier);
  void abandon(Slice& slice);   // only for a cancelled job
  void put_back(Slice& slice);  // only once none of it can arrive any more

  // For the pool and the watch, under the pool's lock.
  Share share;
  void refresh(Job& job);  // it may have a slice ready now
  u32 demand() const;      // the paths that could take a turn
  i64 priority() const { return queue_.empty() ? last_priority_ : queue_.priority(); }
  bool in_background() const { return !queue_.empty() && queue_.priority() == INT64_MIN; }
  PathState& next_turn(std::optional<Slice>& slice);  // only while there is `demand`

 private:
  using Paths = std::vector<std::unique_ptr<PathState>>;

  Paths::iterator find(u32 number);
  std::optional<Slice> take(Job& job, bool packed = false);
  void copy_inline(Job& job, WorkerPool::Lock& lock);
  Slice hand_out(Job& job, const Frame& frame);
  void release(Job& job, WorkerPool::Lock& lock);
  void forget(Job& job);

  const u64 id_;
  const Slicer slicer_;
  const bool checksum_;
  const std::shared_ptr<WorkerPool> pool_;
  const std::shared_ptr<ProgressWatch> watch_;

  std::unordered_map<u64, std::shared_ptr<Job>> jobs_;  // by epoch
  JobQueue queue_;
  Paths paths_;
  std::vector<Counters> counted_;  // by number
  size_t last_path_ = 0;
  i64 last_priority_ = 0;  // stands for frames that have not been read yet
  bool stopping_ = false;
};

}  // namespace kvxfer
