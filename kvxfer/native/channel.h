// One end of the data path between a sender and a receiver: its jobs, and the workers that move them.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include "copier.h"
#include "event_queue.h"

namespace kvxfer {

class Channel;

struct Counters {
  std::atomic<u64> bytes{0}, direct_fragments{0}, packed_fragments{0}, writes{0}, errors{0};
};

// One thread's way of moving slices: a socket, a queue pair, a mapping.
class Worker {
 public:
  virtual ~Worker() = default;
  // Works until `channel.stopping()`, or throws. Afterwards the thread must leave the pool alone.
  virtual void run(Channel& channel, Copier& copier) = 0;
  // Called from another thread, to end any wait but the one in `Channel::wait`.
  virtual void interrupt() {}
  Counters counters;
};

// The policy, which Python sets.
struct Tuning {
  bool sending;
  bool checksum;
  Mode view;         // which sides' adjacency makes a fragment: kDirect for both
  u64 pack_below;    // pack when the mean fragment has fewer bytes
  u64 direct_bytes;  // the most in one direct slice, unless one segment of one layer has more
  u64 packed_bytes;  // the most in one packed slice; at least one segment of one layer
  i64 spin_ns;       // how long a worker looks for more work before it sleeps
  u64 inline_bytes;  // a host job up to this size is copied by `append`, if it is published
  bool copy_at_end;  // move nothing of a job until all of it is published
};

class Channel {
 public:
  // With a progress table, workers `take` slices as it publishes them; without, they `claim` the peer's
  // frames.
  Channel(u64 id, LayoutMap layout, Tuning tuning, std::optional<ProgressTable> progress_table, u32 doorbell,
          std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events);
  ~Channel() { stop(); }

  // For Python.
  void add_worker(std::unique_ptr<Worker> worker);
  // `totals` has each overlap's number of segments; `layer` is a layout map index, or -1 for all.
  std::shared_ptr<Job> start(u64 epoch, const std::vector<u32>& totals, u32 slot, u64 generation,
                             int layer);
  void append(Job& job, u32 overlap, const Segment* segments, u32 count);
  // True if the job has stopped, with no event to follow. Otherwise one follows, or was posted.
  bool cancel(u64 epoch);
  void stop();  // returns when no worker runs
  const std::vector<std::unique_ptr<Worker>>& workers() const { return workers_; }

  // For workers.
  const Tuning& tuning() const { return tuning_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  bool stopping() const { return stopping_.load(std::memory_order_relaxed); }
  // Never waits. Jobs are served oldest first, or in turns, which makes their slices larger.
  std::optional<Slice> take(bool in_turns = false);
  std::optional<Slice> wait();     // as `take`, but empty only when stopping
  Doorbell& doorbell() { return *doorbell_; }  // rings when `take` may have something new
  // Checks a peer's frame, and throws kViolated unless it names bytes that are granted and have not
  // come yet. Empty if the job has ended: the frame's bytes, at most a slice's, are to be dropped.
  std::optional<Slice> claim(const Frame& frame);
  // Each slice ends in one of these, once this end touches its part of the pool no more.
  void finish(Slice& slice, Worker& worker, Copier& copier);
  void abandon(Slice& slice);  // only for a cancelled job

 private:
  bool find_slice(const std::shared_ptr<Job>& job, Slice& slice);
  bool copy_inline(Job& job);
  u32 available(const Job& job, u32 layer) const;
  Slice hand_out(const std::shared_ptr<Job>& job, Frame frame);
  void release(Job& job, std::unique_lock<std::mutex>& lock);

  const u64 id_;
  LayoutMap layout_;
  const Tuning tuning_;
  const std::optional<ProgressTable> progress_table_;
  Doorbell own_doorbell_;
  Doorbell* const doorbell_;
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<EventQueue> events_;

  std::mutex mutex_, workers_mutex_;
  std::list<std::shared_ptr<Job>> jobs_;  // oldest first
  std::unordered_map<u64, std::list<std::shared_ptr<Job>>::iterator> by_epoch_;
  std::atomic<bool> stopping_{false}, busy_{false}, several_workers_{false};
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::thread> threads_;
};

}  // namespace kvxfer
