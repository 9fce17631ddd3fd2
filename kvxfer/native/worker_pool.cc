#include "worker_pool.h"

#include <pthread.h>

#include <algorithm>

#include "channel.h"
#include "checked.h"

namespace kvxfer {
namespace {

// Each worker that is woken wakes as many again, so a wide transfer has all of them in a few steps.
constexpr u32 kWokenAtOnce = 2;
constexpr int kEventsAtOnce = 64;
// Another process owns half of a doorbell, and may take a wake-up that was ours.
constexpr i64 kLongestSleepNs = 250 * kMillisecond;

}  // namespace

WorkerPool::WorkerPool(PoolTuning tuning, std::shared_ptr<Device> device,
                       std::shared_ptr<EventQueue> events)
    : tuning_(tuning), device_(std::move(device)), events_(std::move(events)) {
  try {
    Device::Scope scope(device_.get());
    epoll_ = checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
    for (; last_key_ < tuning.workers; ++last_key_) {
      alarms_.push_back({checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")});
      control(EPOLL_CTL_ADD, alarms_.back().fd, EPOLLIN | EPOLLET, last_key_);
      copiers_.push_back(std::make_unique<Copier>(device_.get(), tuning.staging));
    }
    while (threads_.size() < tuning.workers) {
      threads_.push_back(start_thread("kvxfer-worker", [this](Lock& lock) { work(lock); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void WorkerPool::stop() {
  if (std::lock_guard lock(mutex); std::exchange(stopping_, true)) return;
  for (const Alarm& alarm : alarms_) {  // as a level, it wakes every worker
    epoll_event level{EPOLLIN, {}};
    epoll_ctl(epoll_, EPOLL_CTL_MOD, alarm.fd, &level);
    eventfd_write(alarm.fd, 1);
  }
  for (std::thread& thread : threads_) thread.join();
  for (const Alarm& alarm : alarms_) close(alarm.fd);
  if (epoll_ >= 0) close(epoll_);
}

std::thread WorkerPool::start_thread(const char* name, std::function<void(Lock&)> work) {
  std::thread thread([this, work = std::move(work)] {
    try {
      Device::Scope scope(device_.get());
      Lock lock(mutex);
      work(lock);
    } catch (const std::exception& error) {
      events_->post(kFailed, 0, 0, error.what());
    }
  });
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

void WorkerPool::add(PathState& path) {
  path.signal = path.path->signal();
  if (path.signal.fd >= 0) {
    control(EPOLL_CTL_ADD, path.signal.fd, EPOLLONESHOT, ++last_key_);
    by_key_[path.key = last_key_] = &path;
  }
  if (Doorbell* const doorbell = path.signal.doorbell) {
    const auto look = [this, doorbell, &path] {
      if (path.due || path.running || path.wish.when != Wish::kOnSignal) return false;
      if (doorbell->count() != path.rings) make_due(path);
      return !path.due;
    };
    path.sleeper =
        std::make_unique<Sleeper>(*this, *doorbell, path.channel->tuning().spin_ns, look);
  }
  notice(*path.channel);
}

void WorkerPool::remove(Channel& channel, const std::vector<std::unique_ptr<PathState>>& paths,
                        Lock& lock) {
  channels_.erase(std::remove(channels_.begin(), channels_.end(), &channel), channels_.end());
  channel.share.listed = true;  // so that it is never listed again
  for (const auto& path : paths) remove(*path, lock);
}

void WorkerPool::remove(PathState& path, Lock& lock) {
  path.failed = true;
  turn_ended_.wait(lock, [&] { return !path.running; });
  if (by_key_.erase(path.key)) epoll_ctl(epoll_, EPOLL_CTL_DEL, path.signal.fd, nullptr);
}

void WorkerPool::notice(Channel& channel) {
  if (channel.share.listed) return;
  channels_.push_back(&channel);
  channel.share.listed = true;
}

void WorkerPool::make_due(PathState& path) {
  path.due = true;
  notice(*path.channel);
}

void WorkerPool::wake(Lock& lock) {
  const u32 most = std::min({kWokenAtOnce, asleep_, u32(copiers_.size())});
  u32 wanted = 0, count = 0;
  for (size_t i = 0; i < channels_.size() && wanted < most; ++i) {
    if (!must_wait(*channels_[i])) wanted += channels_[i]->demand();
  }
  int fds[kWokenAtOnce];
  for (Alarm& alarm : alarms_) {
    if (alarms_set_ >= std::min(wanted, most)) break;
    if (!std::exchange(alarm.set, true)) ++alarms_set_, fds[count++] = alarm.fd;
  }
  lock.unlock();
  while (count) eventfd_write(fds[--count], 1);
}

// It stays listed, and the thread that ends a turn in the background then finds it.
bool WorkerPool::must_wait(const Channel& channel) const {
  return background_turns_ >= tuning_.background_workers && channel.in_background();
}

Channel* WorkerPool::choose() {
  const auto content = [](Channel* each) { return !(each->share.listed = each->demand()); };
  channels_.erase(std::remove_if(channels_.begin(), channels_.end(), content), channels_.end());
  if (channels_.empty()) return nullptr;
  // Nobody saves up a share while it is idle or outranked.
  const auto served = [&](const Channel* each) { return std::max(each->share.served, clock_); };
  const bool by_rank = !tuning_.patience || ++turns_ % tuning_.patience;
  const auto first = std::min_element(channels_.begin(), channels_.end(), [&](auto* a, auto* b) {
    if (must_wait(*a) != must_wait(*b)) return must_wait(*b);
    if (by_rank && a->priority() != b->priority()) return a->priority() > b->priority();
    return served(a) < served(b);
  });
  Channel* const channel = *first;
  if (must_wait(*channel)) return nullptr;
  std::rotate(first, first + 1, channels_.end());
  clock_ = served(channel);
  channel->share.served = clock_ + tuning_.turn_bytes;
  return channel;
}

bool WorkerPool::take_turn(Lock& lock) {
  Channel* const channel = copiers_.empty() ? nullptr : choose();
  if (!channel) return false;
  const bool in_background = channel->in_background();
  background_turns_ += in_background;
  std::optional<Slice> slice;
  PathState& path = channel->next_turn(slice);
  path.due = false, path.running = true;
  if (path.signal.doorbell) path.rings = path.signal.doorbell->count();
  std::unique_ptr<Copier> copier = std::move(copiers_.back());
  copiers_.pop_back();
  wake(lock);
  const Wish wish = run(path, *copier, std::move(slice));
  lock.lock();
  if (!asleep_ && !by_key_.empty()) {  // nobody else would hear the other peers
    epoll_event events[kEventsAtOnce];
    lock.unlock();
    const int count = epoll_wait(epoll_, events, kEventsAtOnce, 0);
    lock.lock();
    heed(events, count);
  }
  copiers_.push_back(std::move(copier));
  background_turns_ -= in_background;
  path.running = false, path.wish = wish, path.failed |= path.path->counters.errors > 0;
  path.due |= wish.when == Wish::kNow;
  if (path.sleeper && wish.when == Wish::kOnSignal) path.sleeper->resume();
  notice(*channel);
  turn_ended_.notify_all();
  return true;
}

Wish WorkerPool::run(PathState& path, Copier& copier, std::optional<Slice> slice) {
  try {
    const Wish wish = path.path->step(*path.channel, copier, std::move(slice));
    if (path.key && wish.when == Wish::kOnSignal) {
      control(EPOLL_CTL_MOD, path.signal.fd, path.signal.events | EPOLLONESHOT, path.key);
    }
    return wish;
  } catch (const std::exception& error) {
    copier.settle();
    const auto* known = dynamic_cast<const WorkerError*>(&error);
    ++path.path->counters.errors;
    events_->post(known ? known->kind : kFailed, path.channel->id(), path.number, error.what());
    return {};
  }
}

void WorkerPool::work(Lock& lock) {
  while (!stopping_) {
    if (take_turn(lock)) continue;
    epoll_event event;  // one, so that each further event wakes a further worker
    ++asleep_;
    lock.unlock();
    const int count = epoll_wait(epoll_, &event, 1, -1);
    if (count < 0 && errno != EINTR) checked(count, "epoll_wait");
    lock.lock();
    --asleep_;
    heed(&event, count);
  }
}

void WorkerPool::control(int operation, int fd, u32 events, u64 key) {
  epoll_event event{events, {}};
  event.data.u64 = key;
  checked(epoll_ctl(epoll_, operation, fd, &event), "epoll_ctl");
}

void WorkerPool::heed(const epoll_event* events, int count) {
  for (int i = 0; i < count; ++i) {
    if (const u64 key = events[i].data.u64; key < alarms_.size()) {
      alarms_set_ -= std::exchange(alarms_[key].set, false);
    } else if (const auto found = by_key_.find(key); found != by_key_.end()) {
      make_due(*found->second);
    }
  }
}

Sleeper::Sleeper(WorkerPool& pool, Doorbell& doorbell, i64 spin_ns, std::function<bool()> look)
    : pool_(pool),
      doorbell_(doorbell),
      spin_ns_(spin_ns),
      look_(std::move(look)),
      thread_(pool.start_thread("kvxfer-sleeper", [this](auto& lock) { work(lock); })) {}

Sleeper::~Sleeper() {
  WorkerPool::Lock lock(pool_.mutex);
  stopping_ = true;
  lock.unlock();
  resume();
  doorbell_.ring_all();
  thread_.join();
}

void Sleeper::work(WorkerPool::Lock& lock) {
  for (i64 spin_ns = 0; !stopping_;) {
    const u32 seen = doorbell_.count();
    const bool listening = look_();
    if (pool_.take_turn(lock)) {
      spin_ns = spin_ns_;
    } else if (listening) {
      lock.unlock();
      doorbell_.wait(seen, spin_ns, kLongestSleepNs);
      spin_ns = doorbell_.count() == seen ? 0 : spin_ns_;
      lock.lock();
    } else {
      resumed_.wait(lock);
    }
  }
  pool_.wake(lock);
}

}  // namespace kvxfer
