// One side of the data path between a sender and a receiver: its jobs, and the workers that move
// them.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include "copier.h"
#include "event_queue.h"
#include "tuning.h"

namespace kvxfer {

class Channel;

template <typename Number>
struct Counts {
  Number nbytes{0}, direct{0}, packed{0}, writes{0}, errors{0};  // `direct`, `packed`: fragments
};
using Counters = Counts<u64>;

// One thread's way of moving slices: a socket, a queue pair, a mapping.
class Worker {
 public:
  virtual ~Worker() = default;
  // Works until `channel.stopping()`, or throws. Afterwards the thread must leave the pool alone.
  virtual void run(Channel& channel, Copier& copier) = 0;
  // Called from another thread, to end any wait but the one in `Channel::wait`.
  virtual void interrupt() {}
  Counts<std::atomic<u64>> counters;
};

class Channel {
 public:
  // With a progress table, workers `take` slices as it publishes them; without, they `claim` the
  // peer's frames. With `both_sides`, the layers' planes have the peer's addresses too.
  Channel(u64 id, std::vector<Layer> layers, bool both_sides, Tuning tuning, bool sending,
          bool checksum, bool copy_at_end, const ProgressTable* table, u32 doorbell,
          std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events);
  ~Channel() { stop(); }

  // For Python.
  void add(std::unique_ptr<Worker> worker);
  // `totals` has each overlap's number of segments; `layer` is an index into `layers`, or -1 for
  // all.
  std::shared_ptr<Job> start(u64 epoch, const std::vector<u32>& totals, u32 slot, u64 generation,
                             int layer);
  void append(Job& job, u32 overlap, const Segment* segments, u32 count);
  // True if the job has stopped, with no event to follow. Otherwise one follows, or was posted.
  bool cancel(u64 epoch);
  void stop();  // returns when no worker runs
  // After `stop`: lets go of the workers' buffers and the table. The calls above remain harmless.
  void free_workers();
  std::vector<Counters> counters();  // of each worker, in the order in which they were added

  // For workers.
  bool sending() const { return sending_; }
  const Tuning& tuning() const { return tuning_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  bool stopping() const { return stopping_.load(std::memory_order_relaxed); }
  // Never waits. Jobs are served oldest first, or in turns, which makes their slices larger.
  std::optional<Slice> take(bool in_turns);
  std::optional<Slice> wait();                 // as `take`, but empty only when stopping
  Doorbell& doorbell() { return *doorbell_; }  // rings when `take` may have something new
  // Checks a peer's frame, and throws kViolated unless it names bytes that are granted and have not
  // come yet. Empty if the job has ended: the frame's bytes, at most a slice's, are to be dropped.
  std::optional<Slice> claim(const Frame& frame);
  // Each slice ends in one of these, once this endpoint touches its part of the pool no more.
  void finish(Slice& slice, Worker& worker, Copier& copier);
  void abandon(Slice& slice);  // only for a cancelled job

 private:
  bool find_slice(const std::shared_ptr<Job>& job, Slice& slice);
  bool copy_inline(Job& job);
  u32 available(const Job& job, u32 layer) const;
  Slice hand_out(const std::shared_ptr<Job>& job, Frame frame);
  void release(Job& job, std::unique_lock<std::mutex>& lock);
  void forget(u64 epoch);

  const u64 id_;
  std::vector<Layer> layers_;
  const Tuning tuning_;
  const bool both_sides_, sending_, checksum_;
  const bool copy_at_end_;  // move nothing of a job until all of it is published
  std::shared_ptr<const ProgressTable> table_;
  std::shared_ptr<void> mapping_;  // the table's, which workers need even if it is closed
  Doorbell own_doorbell_;
  Doorbell* doorbell_;
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<EventQueue> events_;

  std::mutex mutex_, workers_mutex_;
  std::list<std::shared_ptr<Job>> jobs_;  // oldest first
  std::unordered_map<u64, std::list<std::shared_ptr<Job>>::iterator> by_epoch_;
  std::atomic<bool> stopping_{false}, busy_{false}, several_workers_{false};
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<Counters> counted_;
  std::vector<std::thread> threads_;
};

}  // namespace kvxfer
