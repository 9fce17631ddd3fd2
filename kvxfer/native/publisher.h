// Turns a sender's `ready` calls into levels on its board, in stream order.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "progress_table.h"
#include "stream_watcher.h"

namespace kvxfer {

// A transfer's hold on a slot. The GIL guards `asked` and `upto`.
struct ProgressSlot : std::enable_shared_from_this<ProgressSlot> {
  const void* owner = nullptr;
  u32 slot = 0;
  u64 generation = 0;
  u32 upto = 0;            // what the current round of announcements covers
  std::vector<u32> asked;  // by layer: the level announced, though perhaps not yet published
  bool open = false;

  bool round_complete() const {
    return std::count(asked.begin(), asked.end(), upto) == i64(asked.size());
  }
};

class Publisher {
 public:
  using Leases = std::vector<std::shared_ptr<ProgressSlot>>;

  // `layers` are the model's numbers of the layers, in the board's order.
  Publisher(ProgressTable board, const std::vector<u32>& layers, std::shared_ptr<StreamWatcher> watcher)
      : state_(std::make_shared<State>(board)), watcher_(std::move(watcher)) {
    index_.assign(*std::max_element(layers.begin(), layers.end()) + 1, -1);
    for (u32 i = 0; i < layers.size(); ++i) index_[layers[i]] = i;
  }

  std::shared_ptr<ProgressSlot> open(u32 slot, u32 upto) {
    const ProgressTable& board = state_->board;
    auto lease = std::make_shared<ProgressSlot>();
    lease->owner = this, lease->slot = slot, lease->generation = board.open(slot),
    lease->upto = upto;
    lease->asked.resize(board.num_layers());
    lease->open = true;
    return lease;
  }

  // From here on no reader is confirmed, and nothing is published to the slot.
  void close(ProgressSlot& lease) {
    std::lock_guard lock(state_->mutex);
    if (lease.open) state_->board.revoke(lease.slot);
    lease.open = false;
  }

  // Announces the layer for all of the leases, or throws and announces it for none.
  void announce(i64 layer, const Leases& leases, u64 stream) {
    if (layer < 0 || layer >= i64(index_.size()) || index_[layer] < 0) {
      throw std::invalid_argument("this cache holds no layer " + std::to_string(layer));
    }
    const u32 index = index_[layer];
    const bool idle = watcher_->idle(stream);
    std::vector<Step> steps;
    for (const auto& lease : leases) {
      if (!lease->open) continue;
      if (lease->owner != this || lease->asked[index] == lease->upto) {
        for (const Step& step : steps) step.lease->asked[index] = step.from;
        throw std::invalid_argument(lease->owner != this ? "a transfer belongs to another sender"
                                                         : "layer " + std::to_string(layer) +
                                                               " was announced twice");
      }
      steps.push_back({lease, lease->asked[index], lease->upto});
      lease->asked[index] = lease->upto;
    }
    if (steps.empty() || (idle && state_->publish(index, steps))) return;
    watcher_->after(stream, [state = state_, index, steps = std::move(steps)] {
      return state->publish(index, steps);
    });
  }

 private:
  struct Step {
    std::shared_ptr<ProgressSlot> lease;
    u32 from, to;
  };

  // Shared with the watcher's queue, which may outlive the announcer.
  struct State {
    explicit State(ProgressTable board) : board(board) {}

    // Returns false while an earlier chunk of the layer still waits on another stream.
    bool publish(u32 index, const std::vector<Step>& steps) {
      u64 listeners[kBells / 64] = {};
      bool complete = true;
      std::lock_guard lock(mutex);
      for (const Step& step : steps) {
        if (!step.lease->open) continue;
        Slot& slot = board.slot(step.lease->slot);
        u32 level = step.from;
        if (slot.levels()[index].compare_exchange_strong(level, step.to)) {
          slot.announcements.fetch_add(1);
          for (u32 i = 0; i < kBells / 64; ++i) listeners[i] |= slot.listeners[i].load();
        } else if (level < step.from) {
          complete = false;
        }
      }
      board.ring(listeners);
      return complete;
    }

    const ProgressTable board;
    std::mutex mutex;
  };

  const std::shared_ptr<State> state_;
  const std::shared_ptr<StreamWatcher> watcher_;
  std::vector<int> index_;
};

}  // namespace kvxfer
