#include <deque>

#include "workers.h"

namespace kvxfer {
namespace {

// Enough to keep the GPU busy. With more, layers would leave one by one instead of together.
constexpr size_t kPiecesInFlight = 3;

class PullLane : public Lane {
  void run(Channel& channel, Mover& mover) override {
    if (mover.device()) return run_on_device(channel, mover, *mover.device());
    while (auto piece = channel.wait()) {
      mover.copy(*piece, kDirect);
      channel.finish(*piece, *this, mover);
    }
  }

  void run_on_device(Channel& channel, Mover& mover, Device& device) {
    std::deque<std::pair<Piece, Handle>> running;
    i64 last_change = 0;
    // Two streams in turn, so that one kernel fills the GPU as the one before it drains.
    Mover second(&device);
    Mover *next = &mover, *other = &second;
    while (!running.empty() || !channel.stopping()) {
      std::optional<Piece> piece;
      if (running.empty()) {
        piece = channel.wait();
      } else if (running.size() < kPiecesInFlight && !channel.stopping()) {
        piece = channel.take(/*in_turns=*/true);
      }
      if (piece) {
        next->start(*piece, kDirect);
        running.emplace_back(std::move(*piece), device.record(next->stream()));
        std::swap(next, other);
        last_change = now_ns();
      } else if (!running.empty() && device.reached(running.front().second)) {
        device.give_back_event(running.front().second);
        channel.finish(running.front().first, *this, mover);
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

class ChecksumLane : public Lane {
  void run(Channel& channel, Mover& mover) override {
    while (auto piece = channel.wait()) channel.finish(*piece, *this, mover);
  }
};

}  // namespace

std::unique_ptr<Lane> make_pull_lane() { return std::make_unique<PullLane>(); }
std::unique_ptr<Lane> make_checksum_lane() { return std::make_unique<ChecksumLane>(); }

}  // namespace kvxfer
