// The parameters of the rules that workers apply. `transport/tuning.py` sets all of them.
// Zero turns a rule off.
#pragma once

#include "strided_copy.h"

namespace kvxfer {

// For one channel.
struct Tuning {
  u64 direct_bytes;  // the most in one direct slice; at least one segment of one layer
  u64 packed_bytes;  // the same for a packed slice
  u64 pack_below;    // pack when the mean fragment has fewer bytes
  u64 inline_bytes;  // a host job up to this size is copied by the messenger, if it is published
  i64 spin_ns;       // how long a path looks for its peer's next move before it waits for a signal
  u32 depth;         // the slices that one path gives a GPU to copy at once
  // An RDMA path's bytes in flight grow with each quick credit, and halve with each slow one.
  u64 least_window, most_window;
  i64 quick_credit_ns, slow_credit_ns;
};

// For the way between a GPU pool and pinned memory.
struct StagingTuning {
  u64 batch_from;     // the copy engines take a slice's fragments one by one from this mean size
  u64 scratch_bytes;  // each worker's device memory, in which a kernel gathers smaller ones
};

// For an endpoint's workers.
struct PoolTuning {
  u32 workers;
  u32 background_workers;  // the most turns at once of channels that have the lowest priority
  u32 patience;            // one turn in so many goes to whoever has waited, whatever its rank
  u64 turn_bytes;          // what a turn costs its peer's share, besides the bytes that it moves
  StagingTuning staging;
};

}  // namespace kvxfer
