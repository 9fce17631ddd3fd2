// Turns a sender's `ready` calls into watermarks on its progress table, in stream order.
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
  u32 upto = 0;            // what the current round of publications covers
  std::vector<u32> asked;  // by layer: the watermark published, though perhaps not yet published
  bool open = false;

  bool round_complete() const {
    return std::count(asked.begin(), asked.end(), upto) == i64(asked.size());
  }
};

class Publisher {
 public:
  using Slots = std::vector<std::shared_ptr<ProgressSlot>>;

  // `layers` are the model's numbers of the layers, in the progress table's order.
  Publisher(ProgressTable progress_table, const std::vector<u32>& layers, std::shared_ptr<StreamWatcher> watcher)
      : state_(std::make_shared<State>(progress_table)), watcher_(std::move(watcher)) {
    index_.assign(*std::max_element(layers.begin(), layers.end()) + 1, -1);
    for (u32 i = 0; i < layers.size(); ++i) index_[layers[i]] = i;
  }

  std::shared_ptr<ProgressSlot> open(u32 slot, u32 upto) {
    const ProgressTable& progress_table = state_->progress_table;
    auto progress = std::make_shared<ProgressSlot>();
    progress->owner = this, progress->slot = slot, progress->generation = progress_table.open(slot),
    progress->upto = upto;
    progress->asked.resize(progress_table.num_layers());
    progress->open = true;
    return held;
  }

  // From here on no reader is confirmed, and nothing is published to the slot.
  void close(ProgressSlot& progress) {
    std::lock_guard lock(state_->mutex);
    if (progress.open) state_->progress_table.revoke(progress.slot);
    progress.open = false;
  }

  // Publishes the layer for all of the slots, or throws and publishes it for none.
  void publish(i64 layer, const Slots& slots, u64 stream) {
    if (layer < 0 || layer >= i64(index_.size()) || index_[layer] < 0) {
      throw std::invalid_argument("this cache holds no layer " + std::to_string(layer));
    }
    const u32 index = index_[layer];
    const bool idle = watcher_->idle(stream);
    std::vector<Step> steps;
    for (const auto& progress : slots) {
      if (!progress->open) continue;
      if (progress->owner != this || progress->asked[index] == progress->upto) {
        for (const Step& step : steps) step.progress->asked[index] = step.from;
        throw std::invalid_argument(progress->owner != this ? "a transfer belongs to another sender"
                                                         : "layer " + std::to_string(layer) +
                                                               " was announced twice");
      }
      steps.push_back({progress, progress->asked[index], progress->upto});
      progress->asked[index] = progress->upto;
    }
    if (steps.empty() || (idle && state_->publish(index, steps))) return;
    watcher_->after(stream, [state = state_, index, steps = std::move(steps)] {
      return state->publish(index, steps);
    });
  }

 private:
  struct Step {
    std::shared_ptr<ProgressSlot> held;
    u32 from, to;
  };

  // Shared with the watcher's queue, which may outlive the publisher.
  struct State {
    explicit State(ProgressTable progress_table) : progress_table(progress_table) {}

    // Returns false while an earlier chunk of the layer still waits on another stream.
    bool publish(u32 index, const std::vector<Step>& steps) {
      u64 listeners[kDoorbells / 64] = {};
      bool complete = true;
      std::lock_guard lock(mutex);
      for (const Step& step : steps) {
        if (!step.progress->open) continue;
        Slot& slot = progress_table.slot(step.progress->slot);
        u32 watermark = step.from;
        if (slot.watermarks()[index].compare_exchange_strong(watermark, step.to)) {
          slot.publications.fetch_add(1);
          for (u32 i = 0; i < kDoorbells / 64; ++i) listeners[i] |= slot.listeners[i].load();
        } else if (watermark < step.from) {
          complete = false;
        }
      }
      progress_table.ring(listeners);
      return complete;
    }

    const ProgressTable progress_table;
    std::mutex mutex;
  };

  const std::shared_ptr<State> state_;
  const std::shared_ptr<StreamWatcher> watcher_;
  std::vector<int> index_;
};

}  // namespace kvxfer
