// A few queries over a long context would leave most of the GPU idle. With SPLIT, several thread
// blocks share a tile's keys, and merge.cu joins what they found.
#pragma once
#include "attention.h"

// One row's attention over some of its keys, whose weights are 2^(score - base).
struct Partial {
  float base, total;  // the total is that of the weights
  float sums[V_DIM];  // of the weighted values; not written if the total is zero
};

INLINE Partial& partial_of(const Params& p, const Work& work, int row, int split) {
  return static_cast<Partial*>(p.scratch)[work.out_row(row) * p.splits + split];
}

// A thread block's keys come in steps of 64 from `first`, a multiple of 16. Its rows see those from
// `begin` up to `end`.
struct Share {
  int begin, first, end;

  INLINE Share(const Params& p, const Work& work, int tile_rows, int split, int splits)
      : begin(work.first_key(p, work.first_row)),
        first(begin & ~15),
        end(work.end_key(work.last_row(tile_rows))) {
    if (splits == 1) return;
    const int keys = 64 * max((max(end - first, 1) - 1) / (64 * splits) + 1, 4);
    first += split * keys;
    end = min(end, first + keys);
  }
};
