// Paged attention in plain float32 arithmetic, for what tensor cores cannot take: float32 tensors,
// and views that cannot be read in whole vectors. A warp computes one row, 32 keys at a time.
#include "attention.h"

constexpr int THREADS = 128, PER_LANE = (V_DIM + 31) / 32, PER_VECTOR = 16 / sizeof(Cached);

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_scalar(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Work work;
  if (!find_work<THREADS / 32>(p, blockIdx.x / KV_HEADS, blockIdx.x % KV_HEADS, work)) return;
  const int lane = threadIdx.x % 32, row = work.first_row + threadIdx.x / 32;
  if (row >= work.rows()) return;

  const T* q = p.q + work.offset(p.q_strides, row);
  const int end = work.end_key(row);
  float highest = MINUS_INFINITY, total = 0, sums[PER_LANE] = {};
  for (int first = work.first_key(p, row); first < end; first += 32) {
    // Each lane scores one key.
    const int key = first + lane;
    float score = key < end ? 0 : MINUS_INFINITY, value_scale = 1;
    i64 value_at = -1;
    if (key < end) {
      const i64 page = work.table(p)[key / BLOCK_SIZE * p.entry_stride], token = key % BLOCK_SIZE;
      if (within(page, p.blocks)) {
        const Cached* k = p.k + work.in_pool(p.k_strides, page, token);
        value_at = work.in_pool(p.v_strides, page, token);
#pragma unroll 8
        for (int d = 0; d < K_DIM; ++d) {
          const i64 element =
              d / PER_VECTOR * p.k_strides.vector + d % PER_VECTOR * p.k_strides.element;
          score += to_float(q[d * p.q_strides.dim]) * to_float(k[element]);
        }
        score *= work.score_scale(p);
        if (K_SCALES == BY_TOKEN) score *= p.k_scales[work.in_pool(p.k_scale_strides, page, token)];
        if (V_SCALES == BY_TOKEN)
          value_scale = p.v_scales[work.in_pool(p.v_scale_strides, page, token)];
      } else {
        count_out_of_range();
      }
    }

    const float now_highest = fmaxf(highest, warp_max(score));
    const float weight = exp2f(score - now_highest), shrink = exp2f(highest - now_highest);
    highest = now_highest;
    total = total * shrink + weight;

    // Each lane sums its own elements of all 32 values.
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sums[i] *= shrink;
#pragma unroll 8
    for (int owner = 0; owner < 32; ++owner) {
      const i64 at = __shfl_sync(WARP, value_at, owner);
      const float share = __shfl_sync(WARP, weight * value_scale, owner);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        const int d = 32 * i + lane;
        if (at >= 0 && d < V_DIM) sums[i] += share * to_float(p.v[at + d * p.v_strides.dim]);
      }
    }
  }

  total = warp_sum(total);
  T* out = p.out + work.out_row(row) * V_DIM;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (32 * i + lane < V_DIM)
      round_into(out[32 * i + lane], end > 0 ? sums[i] / total * work.value_scale(p) : 0);
  }
  if (LSE && lane == 0) p.lse[work.out_row(row)] = log_sum_exp(highest, total);
}
