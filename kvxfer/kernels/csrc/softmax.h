// The online softmax of FlashAttention, on a lane's share of two rows that are eight apart.
#pragma once
#include "partial.h"
#include "tiles.h"

// Hides the keys that a row does not see, in the scores of 16 rows and the keys from `first_key`.
INLINE void mask(Scores& scores, const Params& p, const Work& work, int first_row, int first_key) {
  if (first_key + KEYS <= work.end_key(first_row) && first_key >= work.first_key(p, first_row + 15))
    return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + own_row(half), own_key = first_key + threadIdx.x % 4 * 2;
    const int begin = work.first_key(p, row) - own_key, end = work.end_key(row) - own_key;
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const int key = i / 2 * 8 + i % 2;
      if (key >= end || (WINDOW && key < begin))
        scores[i / 2 * 4 + 2 * half + i % 2] = MINUS_INFINITY;
    }
  }
}

INLINE void scale_by_token(Scores& x, const u8* scales) {
#pragma unroll
  for (int i = 0; i < KEYS / 2; i += 4) {
    const float2 pair = reinterpret_cast<const float2*>(scales)[i + threadIdx.x % 4];
    x[i] *= pair.x, x[i + 1] *= pair.y, x[i + 2] *= pair.x, x[i + 3] *= pair.y;
  }
}

INLINE void round_weights(Weights& weights, const Scores& exact) {
#pragma unroll
  for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack(Weight{}, exact[2 * i], exact[2 * i + 1]);
}

// Each of four neighbouring lanes has one quarter of four vectors, and gets one whole vector.
INLINE void trade_quarters(u32 (&x)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 got = __shfl_xor_sync(WARP, upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? got : x[i];
      x[i + bit] = upper ? x[i + bit] : got;
    }
  }
}

struct Softmax {
  // A weight is 2^(score - base). The base follows the highest score only when that is more than
  // SLACK above it, so the sums seldom need rescaling.
  static constexpr float SLACK = 6;

  const float scale;
  float base[2] = {MINUS_INFINITY, MINUS_INFINITY}, totals[2] = {}, shrink[2];
  bool base_moved;

  // Turns scores into weights. If the base moved, `rescale` the sums before adding to them.
  INLINE void weigh(Scores& scores) {
    bool moved = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[2] = {scores[2 * half], scores[2 * half + 1]};
#pragma unroll
      for (int i = 4 + 2 * half; i < KEYS / 2; i += 4)
        tops[0] = fmaxf(tops[0], scores[i]), tops[1] = fmaxf(tops[1], scores[i + 1]);
      float top = fmaxf(tops[0], tops[1]);
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 2)) * scale;

      const bool moves = top > base[half] + SLACK;
      shrink[half] = moves ? fast_exp2(base[half] - top) : 1;
      base[half] = moves ? top : base[half];
      moved |= moves;
    }
    base_moved = __any_sync(WARP, moved);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shift = base[half] == MINUS_INFINITY ? 0 : -base[half];
      totals[half] *= shrink[half];
#pragma unroll
      for (int i = 2 * half; i < KEYS / 2; i += 4) {
        scores[i] = fast_exp2(fmaf(scores[i], scale, shift));
        scores[i + 1] = fast_exp2(fmaf(scores[i + 1], scale, shift));
        totals[half] += scores[i] + scores[i + 1];
      }
    }
  }

  INLINE void rescale(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 32 * V_PANELS; ++i) sums[i] *= shrink[i / 2 % 2];
  }

  // All of one step, for a kernel that waits for its products. `scales` are those that `Fetcher`
  // brought.
  // On short contexts, the branch of LAZY costs more than it saves.
  template <bool LAZY>
  INLINE void step(Scores& scores, Weights& weights, Sums& sums, const Params& p, const Work& work,
                   int first_row, int first_key, const u8* scales) {
    if (K_SCALES == BY_TOKEN) scale_by_token(scores, scales);
    mask(scores, p, work, first_row, first_key);
    weigh(scores);
    if (!LAZY || base_moved) rescale(sums);
    if (V_SCALES == BY_TOKEN) scale_by_token(scores, scales + 64 * sizeof(float));
    round_weights(weights, scores);
  }

  INLINE float row_total(int half) const {
    const float total = totals[half] + __shfl_xor_sync(WARP, totals[half], 1);
    return total + __shfl_xor_sync(WARP, total, 2);
  }

  // Writes the results of the 16 rows from `first_row`. The sums are of the columns from `column`.
  INLINE void write(const Sums& sums, const Params& p, const Work& work, int first_row,
                    int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + own_row(half), own_column = column + threadIdx.x % 4 * 8;
      const float total = row_total(half),
                  share = total == 0 ? 0 : __fdividef(work.value_scale(p), total);
      T* out = p.out + work.out_row(row) * V_DIM + own_column;
#pragma unroll
      for (int ahead = 0; ahead < 64 * V_PANELS; ahead += 32) {
        u32 x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = sums + ahead / 2 + 4 * i + 2 * half;
          x[i] = pack(T{}, pair[0] * share, pair[1] * share);
        }
        trade_quarters(x);
        if (row < work.rows() && own_column + ahead < V_DIM)
          save_16_bytes(out + ahead, {x[0], x[1], x[2], x[3]});
      }
      if (LSE && row < work.rows() && own_column == 0)
        p.lse[work.out_row(row)] = log_sum_exp(base[half], total);
    }
  }

  // The same for one split of the keys, for merge.cu.
  INLINE void write_partial(const Sums& sums, const Params& p, const Work& work, int first_row,
                            int split, int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + own_row(half), own_column = column + threadIdx.x % 4 * 2;
      const float total = row_total(half), share = work.value_scale(p);
      if (row >= work.rows()) continue;
      Partial& partial = partial_of(p, work, row, split);
      if (own_column == 0) partial.base = base[half], partial.total = total;
      if (total == 0) continue;
#pragma unroll
      for (int ahead = 0; ahead < 64 * V_PANELS; ahead += 8) {
        const float* pair = sums + ahead / 2 + 2 * half;
        if (column + ahead < V_DIM)
          save(partial.sums + own_column + ahead,
               Vector<float, 2>{pair[0] * share, pair[1] * share});
      }
    }
  }
};
