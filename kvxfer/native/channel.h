// One end of the data path between a sender and a receiver: its jobs, and the lanes that move them.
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

// One thread's way of moving pieces: a socket, a queue pair, a mapping.
class Lane {
 public:
  virtual ~Lane() = default;
  // Works until `channel.stopping()`, or throws. Afterwards the thread must leave the pool alone.
  virtual void run(Channel& channel, Mover& mover) = 0;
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
  u64 direct_bytes;  // the most in one direct piece, unless one segment of one layer has more
  u64 packed_bytes;  // the most in one packed piece; at least one segment of one layer
  i64 spin_ns;       // how long a lane looks for more work before it sleeps
  u64 inline_bytes;  // a host job up to this size is copied by `append`, if it is announced
  bool copy_at_end;  // move nothing of a job until all of it is announced
};

class Channel {
 public:
  // With a board, lanes `take` pieces as it announces them; without, they `claim` the peer's
  // frames.
  Channel(u64 id, LayoutMap route, Tuning tuning, std::optional<ProgressTable> board, u32 bell,
          std::shared_ptr<Device> device, std::shared_ptr<EventQueue> outbox);
  ~Channel() { stop(); }

  // For Python.
  void add_lane(std::unique_ptr<Lane> lane);
  // `totals` has each group's number of segments; `layer` is a route index, or -1 for all.
  std::shared_ptr<Job> start(u64 ticket, const std::vector<u32>& totals, u32 slot, u64 generation,
                             int layer);
  void append(Job& job, u32 group, const Segment* segments, u32 count);
  // True if the job has stopped, with no report to follow. Otherwise one follows, or was posted.
  bool cancel(u64 ticket);
  void stop();  // returns when no lane runs
  const std::vector<std::unique_ptr<Lane>>& lanes() const { return lanes_; }

  // For lanes.
  const Tuning& tuning() const { return tuning_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  bool stopping() const { return stopping_.load(std::memory_order_relaxed); }
  // Never waits. Jobs are served oldest first, or in turns, which makes their pieces larger.
  std::optional<Piece> take(bool in_turns = false);
  std::optional<Piece> wait();     // as `take`, but empty only when stopping
  Bell& bell() { return *bell_; }  // rings when `take` may have something new
  // Checks a peer's frame, and throws kViolated unless it names bytes that are granted and have not
  // come yet. Empty if the job has ended: the frame's bytes, at most a piece's, are to be dropped.
  std::optional<Piece> claim(const Frame& frame);
  // Each piece ends in one of these, once this end touches its part of the pool no more.
  void finish(Piece& piece, Lane& lane, Mover& mover);
  void abandon(Piece& piece);  // only for a cancelled job

 private:
  bool find_piece(const std::shared_ptr<Job>& job, Piece& piece);
  bool copy_inline(Job& job);
  u32 available(const Job& job, u32 layer) const;
  Piece hand_out(const std::shared_ptr<Job>& job, Frame frame);
  void release(Job& job, std::unique_lock<std::mutex>& lock);

  const u64 id_;
  LayoutMap route_;
  const Tuning tuning_;
  const std::optional<ProgressTable> board_;
  Bell own_bell_;
  Bell* const bell_;
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<EventQueue> outbox_;

  std::mutex mutex_, lanes_mutex_;
  std::list<std::shared_ptr<Job>> jobs_;  // oldest first
  std::unordered_map<u64, std::list<std::shared_ptr<Job>>::iterator> by_ticket_;
  std::atomic<bool> stopping_{false}, busy_{false}, several_lanes_{false};
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<std::thread> threads_;
};

}  // namespace kvxfer
