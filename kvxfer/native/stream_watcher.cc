#include "stream_watcher.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>

namespace kvxfer {

// Events are polled: blocking on one stream's would hold up every other stream's.
constexpr std::chrono::microseconds kPollInterval{30};

StreamWatcher::StreamWatcher(std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events)
    : device_(std::move(device)), events_(std::move(events)) {
  if (!device_) return;
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "kvxfer-watcher");
    prctl(PR_SET_TIMERSLACK, 1000);
    try {
      run();
    } catch (const std::exception& error) {
      events_->post(kFailed, 0, 0, error.what());
    }
  });
}

bool StreamWatcher::idle(u64 stream) {
  Device::Scope scope(device_.get());
  return !device_ || device_->idle(Handle(stream));
}

void StreamWatcher::after(u64 stream, Action action) {
  Device::Scope scope(device_.get());
  const Handle event = device_->record(Handle(stream));
  std::unique_lock lock(mutex_);
  arrivals_.push_back({stream, event, std::move(action)});
  lock.unlock();
  arrived_.notify_one();
}

bool StreamWatcher::mark(u64 stream, u64 token) {
  if (idle(stream)) return true;
  after(stream, [this, token] { return events_->post(kPassed, 0, token), true; });
  return false;
}

void StreamWatcher::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  arrived_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void StreamWatcher::run() {
  Device::Scope scope(device_.get());
  std::list<Entry> waiting;
  std::vector<u64> busy;
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      arrived_.wait(lock, [&] { return stopping_ || !arrivals_.empty() || !waiting.empty(); });
      waiting.splice(waiting.end(), arrivals_);
      if (stopping_) break;
    }
    busy.clear();
    waiting.remove_if([&](Entry& entry) {
      if (std::count(busy.begin(), busy.end(), entry.stream)) return false;
      if (!device_->reached(entry.event)) return busy.push_back(entry.stream), false;
      return entry.action() && (device_->give_back_event(entry.event), true);
    });
    if (!waiting.empty()) std::this_thread::sleep_for(kPollInterval);
  }
  for (Entry& entry : waiting) device_->give_back_event(entry.event);
}

}  // namespace kvxfer
