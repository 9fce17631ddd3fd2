#include <deque>

#include "workers.h"

namespace kvxfer {
namespace {

class PullWorker : public Worker {
  void run(Channel& channel, Copier& copier) override {
    const bool copies = !channel.sending();
    if (copies && copier.device()) return run_on_device(channel, copier, *copier.device());
    while (auto slice = channel.wait()) {
      if (copies) copier.copy(*slice, kDirect);
      channel.finish(*slice, *this, copier);
    }
  }

  void run_on_device(Channel& channel, Copier& copier, Device& device) {
    std::deque<std::pair<Slice, Handle>> running;
    i64 last_change = 0;
    // Two streams in turn, so that one kernel fills the GPU as the one before it drains.
    Copier second(&device);
    Copier *next = &copier, *other = &second;
    while (!running.empty() || !channel.stopping()) {
      std::optional<Slice> slice;
      if (running.empty()) {
        slice = channel.wait();
      } else if (running.size() < channel.tuning().depth && !channel.stopping()) {
        slice = channel.take(channel.tuning().in_turns);
      }
      if (slice) {
        next->start(*slice, kDirect);
        running.emplace_back(std::move(*slice), device.record(next->stream()));
        std::swap(next, other);
        last_change = now_ns();
      } else if (!running.empty() && device.reached(running.front().second)) {
        device.give_back_event(running.front().second);
        channel.finish(running.front().first, *this, copier);
        running.pop_front();
        last_change = now_ns();
      } else if (now_ns() - last_change > kMillisecond) {
        usleep(30);  // the GPU is busy with other work
      } else {
        for (int i = 0; i < 16; ++i) relax();
      }
    }
  }
};

}  // namespace

std::unique_ptr<Worker> make_pull_worker() { return std::make_unique<PullWorker>(); }

}  // namespace kvxfer
