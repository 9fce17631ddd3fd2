// Paged attention for requests of a few rows, whose limit is the speed of memory. A thread block
// computes 16 rows. Of every 64 keys, each of its four warps takes 16 through a ring of its own, so
// they meet only at the end. fp8 is widened in registers.
#include "fetcher.h"
#include "softmax.h"

constexpr int THREADS = 128, WARPS = 4, ROWS = 16;
constexpr bool FP8 = sizeof(Cached) == 1;
constexpr int KEYS_BYTES = (FP8 ? (K_PANELS + 1) / 2 : K_PANELS) * PANEL_BYTES;
constexpr int STEP_BYTES = KEYS_BYTES + (FP8 ? (V_PANELS + 1) / 2 : V_PANELS) * PANEL_BYTES;
constexpr int RING_BYTES = STAGES * STEP_BYTES, SCALES_AT = WARPS * RING_BYTES;
constexpr int K_PAIRS = (K_DIM + 31) / 32, V_PAIRS = (V_DIM + 31) / 32;  // of 16 columns

extern __shared__ __align__(1024) u8 shared[];

using Queries = u32[8 * K_PAIRS];

// Of each 16 columns, a lane holds two pairs. In fp8 they are neighbours, as it reads four bytes.
INLINE int own_column(int pair) {
  return FP8 ? threadIdx.x % 4 * 4 + 2 * pair : threadIdx.x % 4 * 2 + 8 * pair;
}

INLINE void read_queries(Queries& q, const Params& p, const Work& work) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = work.first_row + own_row(half);
    const T* from = p.q + work.offset(p.q_strides, row);
#pragma unroll
    for (int i = 0; i < 4 * K_PAIRS; ++i) {
      const int column = i / 2 * 16 + own_column(i % 2);
      q[2 * i + half] =
          row < work.rows() && column < K_DIM ? *reinterpret_cast<const u32*>(from + column) : 0;
    }
  }
}

template <class Narrow = Cached>
INLINE void multiply_keys(Scores& scores, const Queries& q, u32 k) {
#pragma unroll
  for (int step = 0; step < 2 * K_PAIRS; step += FP8 ? 2 : 1) {
    u32 b[4];
    load_operands(b, k, 0, FP8 ? step / 2 : step);
#pragma unroll
    for (int keys = 0; keys < 2; ++keys) {
      if constexpr (sizeof(Narrow) == 1) {
        const uint4 x = widen_eight<T, Narrow>(b[2 * keys], b[2 * keys + 1]);
        const u32 wide[] = {x.x, x.y, x.z, x.w};
        mma(T{}, scores + 4 * keys, q + 4 * step, wide);
        mma(T{}, scores + 4 * keys, q + 4 * step + 4, wide + 2);
      } else {
        mma(T{}, scores + 4 * keys, q + 4 * step, b + 2 * keys);
      }
    }
  }
}

// Of fp8, a lane gets two columns of two keys. So of each 16 columns, the sums have the even ones
// first, and then the odd ones.
template <class Narrow = Cached>
INLINE void multiply_values(Sums& sums, const Weights& weights, u32 v) {
#pragma unroll
  for (int step = 0; step < 2 * V_PAIRS; step += FP8 ? 2 : 1) {
    u32 b[4];
    load_transposed(b, v, 0, FP8 ? step / 2 : step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (sizeof(Narrow) == 1) {
        const uint4 x = widen_eight<Weight, Narrow>(__byte_perm(b[2 * i], 0, 0x3120),
                                                    __byte_perm(b[2 * i + 1], 0, 0x3120));
        const u32 even[] = {x.x, x.z}, odd[] = {x.y, x.w};
        mma(Weight{}, sums + 8 * (step + i), weights, even);
        mma(Weight{}, sums + 8 * (step + i) + 4, weights, odd);
      } else {
        mma(Weight{}, sums + 8 * step + 4 * i, weights, b + 2 * i);
      }
    }
  }
}

INLINE void leave(Partial (&partials)[ROWS], const Softmax& softmax, const Sums& sums, int rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.row_total(half);
    if (own_row(half) >= rows) continue;
    Partial& partial = partials[own_row(half)];
    if (threadIdx.x % 4 == 0) partial.base = softmax.base[half], partial.total = total;
#pragma unroll
    for (int i = 0; i < V_DIM / 8; ++i) {
      const float* own = sums + i / 2 * 8 + 2 * half + i % 2 * (FP8 ? 1 : 4);
      save(partial.sums + i / 2 * 16 + own_column(i % 2),
           Vector<float, 2>{own[0], own[FP8 ? 4 : 1]});
    }
  }
}

// Joins what the four warps found for a row, by one warp.
INLINE void join(const Partial (*partials)[ROWS], int own, const Params& p, const Work& work,
                 int split) {
  const int lane = threadIdx.x % 32, row = work.first_row + own;
  float base = MINUS_INFINITY, total = 0, weights[WARPS];
#pragma unroll
  for (int i = 0; i < WARPS; ++i) base = fmaxf(base, partials[i][own].base);
#pragma unroll
  for (int i = 0; i < WARPS; ++i) {
    weights[i] = partials[i][own].total == 0 ? 0 : fast_exp2(partials[i][own].base - base);
    total += weights[i] * partials[i][own].total;
  }
  const float share = total == 0 ? 0 : __fdividef(work.value_scale(p), SPLIT ? 1 : total);
#pragma unroll
  for (int ahead = 0; ahead < V_DIM; ahead += 64) {
    const int column = ahead + 2 * lane;
    if (column >= V_DIM) break;
    float pair[2] = {};
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const auto part = load<2>(partials[i][own].sums + column);
      pair[0] += weights[i] * part.at[0], pair[1] += weights[i] * part.at[1];
    }
    pair[0] *= share, pair[1] *= share;
    if (SPLIT) {
      save(partial_of(p, work, row, split).sums + column, round_all<float>(pair));
    } else {
      save(p.out + work.out_row(row) * V_DIM + column, round_all<T>(pair));
    }
  }
  if (lane > 0) return;
  if (SPLIT) {
    Partial& partial = partial_of(p, work, row, split);
    partial.base = base, partial.total = total;
  } else if (LSE) {
    p.lse[work.out_row(row)] = log_sum_exp(base, total);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) decode(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const u32 splits = SPLIT ? p.splits : 1, split = blockIdx.x / KV_HEADS % splits;
  Work work;
  if (!find_work<ROWS>(p, blockIdx.x / KV_HEADS / splits, blockIdx.x % KV_HEADS, work)) return;

  const Share share(p, work, ROWS, split, splits);
  const int warp = own_warp();
  const u32 start = __cvta_generic_to_shared(shared), ring = start + warp * RING_BYTES;
  Fetcher<false> fetcher(p, work, share, 0);
  const auto fetch = [&](u32 stage) {
    fetcher.fetch(false, stage, start + SCALES_AT);
    fetcher.fetch(true, stage + KEYS_BYTES, start + SCALES_AT);
  };
  Queries q;
  read_queries(q, p, work);
#pragma unroll
  for (int i = 0; i < STAGES; ++i) fetch(ring + i * STEP_BYTES);

  Softmax softmax{work.score_scale(p)};
  Sums sums = {};
  u32 stage = ring;
  for (int key = share.first; key < share.end; key += 64) {
    wait_for_copies<2 * (STAGES - 1)>();
    __syncwarp();
    Scores scores = {};
    Weights weights;
    multiply_keys(scores, q, stage);
    const u8* scales =
        shared + SCALES_AT + fetcher.scales_offset(key) + warp * KEYS * sizeof(float);
    softmax.step<true>(scores, weights, sums, p, work, work.first_row, key + warp * KEYS, scales);
    multiply_values(sums, weights, stage + KEYS_BYTES);
    __syncwarp();
    fetch(stage);
    stage = stage == ring + RING_BYTES - STEP_BYTES ? ring : stage + STEP_BYTES;
  }
  if (fetcher.met_a_bad_block) count_out_of_range();

  // The rings are no longer needed.
  const auto partials = reinterpret_cast<Partial(*)[ROWS]>(shared);
  const int rows = min(work.rows() - work.first_row, ROWS);
  __syncthreads();
  leave(partials[warp], softmax, sums, rows);
  __syncthreads();
  for (int row = warp; row < rows; row += WARPS) join(partials, row, p, work, split);
}
