// Turns a sender's `ready` calls into watermarks in its progress table, in stream order.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "forks.h"
#include "progress_table.h"
#include "stream_watcher.h"

namespace kvxfer {

// A transfer's hold on a slot. The GIL guards `asked` and `upto`.
struct ProgressSlot : std::enable_shared_from_this<ProgressSlot> {
  const void* owner = nullptr;
  u32 slot = 0;
  u64 generation = 0;
  u32 upto = 0;            // the tokens that the current round of `publish` calls covers
  std::vector<u32> asked;  // by layer: its watermark, once the stream has got that far
  bool open = false;

  bool round_complete() const {
    return std::count(asked.begin(), asked.end(), upto) == i64(asked.size());
  }
};

class Publisher {
 public:
  // `layers` are the model's numbers of the layers, in the table's order.
  Publisher(std::shared_ptr<ProgressTable> table, const std::vector<u32>& layers,
            std::shared_ptr<StreamWatcher> watcher)
      : table_(std::move(table)), watcher_(std::move(watcher)) {
    index_.assign(*std::max_element(layers.begin(), layers.end()) + 1, -1);
    for (u32 i = 0; i < layers.size(); ++i) index_[layers[i]] = i;
  }

  // The result is closed already if the table is.
  std::shared_ptr<ProgressSlot> open(u32 slot, u32 upto) {
    auto progress = std::make_shared<ProgressSlot>();
    progress->owner = this, progress->slot = slot, progress->upto = upto;
    progress->asked.resize(table_->num_layers());
    progress->open = table_->is_open();
    if (progress->open) progress->generation = table_->reset(slot);
    return progress;
  }

  // From here on no reader is confirmed, and nothing is published to the slot.
  void close(ProgressSlot& progress) {
    std::lock_guard lock(table_->mutex);
    if (progress.open) table_->revoke(progress.slot);
    progress.open = false;
  }

  // Publishes the layer in all of the open slots, or throws and publishes it in none.
  void publish(i64 layer, const std::vector<ProgressSlot*>& slots, u64 stream) {
    birthplace_.check();
    if (layer < 0 || layer >= i64(index_.size()) || index_[layer] < 0) {
      throw std::invalid_argument("this cache holds no layer " + std::to_string(layer));
    }
    const u32 index = index_[layer];
    const bool idle = watcher_->idle(stream);
    std::vector<Step> steps;
    for (ProgressSlot* progress : slots) {
      if (!progress->open) continue;
      if (progress->owner != this || progress->asked[index] == progress->upto) {
        for (const Step& step : steps) step.progress->asked[index] = step.from;
        throw std::invalid_argument(progress->owner != this ? "a transfer belongs to another sender"
                                                            : "layer " + std::to_string(layer) +
                                                                  " was announced twice");
      }
      // This pointer owns no Python object, because the watcher drops it without the GIL.
      steps.push_back({progress->shared_from_this(), progress->asked[index], progress->upto});
      progress->asked[index] = progress->upto;
    }
    if (steps.empty() || (idle && advance(*table_, index, steps))) return;
    watcher_->after(stream, [table = table_, index, steps = std::move(steps)] {
      return advance(*table, index, steps);
    });
  }

 private:
  struct Step {
    std::shared_ptr<ProgressSlot> progress;
    u32 from, to;
  };

  // Returns false while an earlier chunk of the layer still waits on another stream.
  static bool advance(ProgressTable& table, u32 index, const std::vector<Step>& steps) {
    u64 listeners[kDoorbells / 64] = {};
    bool complete = true;
    std::lock_guard lock(table.mutex);
    for (const Step& step : steps) {
      if (!step.progress->open || !table.is_open()) continue;
      Slot& slot = table.slot(step.progress->slot);
      u32 watermark = step.from;
      if (slot.watermarks()[index].compare_exchange_strong(watermark, step.to)) {
        slot.publications.fetch_add(1);
        if (table.changes()) table.changes()[table.group_of(step.progress->slot)].fetch_add(1);
        for (u32 i = 0; i < kDoorbells / 64; ++i) listeners[i] |= slot.listeners[i].load();
      } else if (watermark < step.from) {
        complete = false;
      }
    }
    table.ring(listeners);
    return complete;
  }

  const std::shared_ptr<ProgressTable> table_;
  const std::shared_ptr<StreamWatcher> watcher_;
  std::vector<int> index_;
  const Birthplace birthplace_;
};

}  // namespace kvxfer
