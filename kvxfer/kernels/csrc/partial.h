#pragma once

// One row's attention over some of its keys, whose weights are 2^(score - highest).
template <int N>
struct Partial {
  float highest, total;  // of the scores, and of the weights
  float sums[N];         // of the weighted values; not written if the total is zero
};
