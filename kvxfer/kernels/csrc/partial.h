#pragma once

// One row's attention over some of its keys, whose weights are 2^(score - base).
struct Partial {
  float base, total;  // the total is that of the weights
  float sums[V_DIM];  // of the weighted values; not written if the total is zero
};
