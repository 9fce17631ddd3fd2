// The parameters of the rules that workers apply. `transport/tuning.py` sets all of them.
// Zero turns a rule off.
#pragma once

#include "strided_copy.h"

namespace kvxfer {

struct Tuning {
  u64 direct_bytes;  // the most in one direct slice; at least one segment of one layer
  u64 packed_bytes;  // the same for a packed slice
  u64 pack_below;    // pack when the mean fragment has fewer bytes
  u64 inline_bytes;  // a host job up to this size is copied by `append`, if it is published
  i64 spin_ns;       // how long a worker looks for more work before it sleeps
  u32 depth;         // the slices that a worker which pulls on a GPU has in flight
  bool in_turns;     // a worker with slices in flight serves the jobs in turns, not oldest first
  // An RDMA worker's bytes in flight grow with each quick credit, and halve with each slow one.
  u64 least_window, most_window;
  i64 quick_credit_ns, slow_credit_ns;
};

}  // namespace kvxfer
