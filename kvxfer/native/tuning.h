// The parameters of the rules that workers apply. `transport/tuning.py` sets all of them.
#pragma once

#include "strided_copy.h"

namespace kvxfer {

struct Tuning {
  u64 direct_bytes;  // the most in one direct slice; at least one segment of one layer
  u64 packed_bytes;  // the same for a packed slice
  u64 pack_below;    // pack when the mean fragment has fewer bytes
  u64 inline_bytes;  // a host job up to this size is copied by `append`, if it is published
  i64 spin_ns;       // how long a worker looks for more work before it sleeps
  // A worker that pulls on a GPU has up to `depth` slices in flight. While it has any, it serves
  // the jobs `in_turns`, or else oldest first.
  u32 depth;
  bool in_turns;
  // An RDMA worker's bytes in flight grow with each quick credit, and halve with each slow one.
  u64 least_window, most_window;
  i64 quick_credit_ns, slow_credit_ns;
};

}  // namespace kvxfer
