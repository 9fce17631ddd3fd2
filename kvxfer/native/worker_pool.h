// An endpoint's workers, which take turns on the paths of all its channels.
#pragma once

#include <sys/epoll.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "event_queue.h"
#include "path.h"

namespace kvxfer {

class Sleeper;

// What the pool knows of a path.
struct PathState {
  Channel* channel;
  u32 number;  // among all that its channel has had
  std::unique_ptr<Path> path;
  Signal signal;
  Wish wish;
  bool due = true;  // its first turn tells what it wants
  bool running = false, failed = false;
  u64 key = 0;                       // names it to epoll
  std::unique_ptr<Sleeper> sleeper;  // for a signal that is a doorbell
  u32 rings = 0;                     // that doorbell's count when the last turn began
};

// What the pool knows of a channel.
struct Share {
  u64 served = 0;  // bytes, on the pool's clock
  bool listed = false;
};

// A turn goes to the channel with the highest priority, and among equals to the one that has been
// served the fewest bytes. One turn in `patience` ignores priorities. Channels that have only
// jobs of the lowest possible priority are in the background, and leave some workers idle.
class WorkerPool {
 public:
  using Lock = std::unique_lock<std::mutex>;

  WorkerPool(PoolTuning tuning, std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events);
  ~WorkerPool() { stop(); }
  // Only once its channels and sleepers have stopped.
  void stop();

  const PoolTuning& tuning() const { return tuning_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  EventQueue& events() const { return *events_; }

  // Guards the pool, and the jobs and paths of all its channels. The calls below need it.
  std::mutex mutex;

  void add(PathState& path);
  void remove(PathState& path, Lock& lock);  // returns once it is not running, as it never will
  // Returns once none of the channel's paths is running. None will run again.
  void remove(Channel& channel, const std::vector<std::unique_ptr<PathState>>& paths, Lock& lock);
  // The channel may have a path that wants a turn. A thread that takes no turn itself must `wake`.
  void notice(Channel& channel);
  void make_due(PathState& path);
  // Wakes the workers that are needed, and unlocks.
  void wake(Lock& lock);
  // Runs one path on this thread, unlocked meanwhile. Returns false, without having unlocked, if
  // no path wants a turn or as many are running as there are workers.
  bool take_turn(Lock& lock);
  // Starts a thread that may take turns. It calls `work` under the lock.
  std::thread start_thread(const char* name, std::function<void(Lock&)> work);

 private:
  // Sleeping workers all wait on the one epoll. Each alarm that is set wakes another of them.
  struct Alarm {
    int fd;
    bool set = false;
  };

  void work(Lock& lock);
  Channel* choose();
  bool must_wait(const Channel& channel) const;
  Wish run(PathState& path, Copier& copier, std::optional<Slice> slice);
  void control(int operation, int fd, u32 events, u64 key);
  void heed(const epoll_event* events, int count);

  const PoolTuning tuning_;
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<EventQueue> events_;
  int epoll_ = -1;
  std::vector<Alarm> alarms_;
  std::vector<std::unique_ptr<Copier>> copiers_;  // the free ones: a turn needs one
  std::vector<std::thread> threads_;
  std::unordered_map<u64, PathState*> by_key_;
  std::vector<Channel*> channels_;  // those that may want a turn, the one served last at the end
  std::condition_variable turn_ended_;
  u64 last_key_ = 0, clock_ = 0, turns_ = 0;
  u32 asleep_ = 0, alarms_set_ = 0, background_turns_ = 0;
  bool stopping_ = false;
};

// A futex cannot join an epoll, so each doorbell has a thread that sleeps on it. Once woken, it
// takes turns as a worker does, which spares the wake-up of one.
class Sleeper {
 public:
  // `look` runs under the pool's lock, and tells the pool what the rings have brought. If it
  // returns false, the doorbell is ignored until `resume`.
  Sleeper(WorkerPool& pool, Doorbell& doorbell, i64 spin_ns, std::function<bool()> look);
  ~Sleeper();  // without the pool's lock
  void resume() { resumed_.notify_one(); }

 private:
  void work(WorkerPool::Lock& lock);

  WorkerPool& pool_;
  Doorbell& doorbell_;
  const i64 spin_ns_;
  const std::function<bool()> look_;
  std::condition_variable resumed_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace kvxfer
