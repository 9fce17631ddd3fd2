#include <deque>

#include "paths.h"

namespace kvxfer {
namespace {

class PullPath : public Path {
  Wish step(Channel& channel, Copier& copier, std::optional<Slice> slice) override {
    if (slice) {
      if (!channel.sending()) copier.copy(*slice, kDirect);
      channel.finish(*slice, *this, copier);
    }
    return {Wish::kNever, true};
  }
};

// It polls its kernels, so that a slice which is published meanwhile can join them.
class DevicePullPath : public Path {
 public:
  explicit DevicePullPath(Device* device) : copiers_{Copier(device), Copier(device)} {}

 private:
  Wish step(Channel& channel, Copier& copier, std::optional<Slice> slice) override {
    if (slice) {
      Completion kernel = copiers_[launches_++ % 2].start(*slice, kDirect);
      running_.emplace_back(std::move(*slice), std::move(kernel));
      last_change_ = now_ns();
    } else if (!running_.empty() && running_.front().second.reached()) {
      channel.finish(running_.front().first, *this, copier);
      running_.pop_front();
      last_change_ = now_ns();
    } else if (now_ns() - last_change_ > kMillisecond) {
      usleep(30);  // the GPU is busy with other work
    } else {
      for (int i = 0; i < 16; ++i) relax();
    }
    const u32 held = running_.size();
    return {held ? Wish::kNow : Wish::kNever, held < channel.tuning().depth, held};
  }

  void stop() override {
    for (Copier& copier : copiers_) copier.settle();
    running_.clear();
  }

  // Two streams in turn, so that one kernel fills the GPU as the one before it drains.
  Copier copiers_[2];
  std::deque<std::pair<Slice, Completion>> running_;
  u64 launches_ = 0;
  i64 last_change_ = 0;
};

}  // namespace

std::unique_ptr<Path> make_pull_path(const Channel& channel) {
  if (channel.sending() || !channel.device()) return std::make_unique<PullPath>();
  Device::Scope scope(channel.device().get());
  return std::make_unique<DevicePullPath>(channel.device().get());
}

}  // namespace kvxfer
