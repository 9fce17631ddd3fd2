// Paged attention in plain float32 arithmetic, for what tensor cores cannot take: float32 tensors,
// and views that cannot be read 16 bytes at a time. A warp computes one row, 32 keys at a time.
#include "attention.h"

constexpr int THREADS = 128, PER_LANE = (DIM + 31) / 32, PER_VECTOR = 16 / sizeof(T);

extern "C" __global__ void __launch_bounds__(THREADS) attention_scalar(const Params p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Work work;
  if (!find_work<THREADS / 32>(p, 1, work)) return;
  const int lane = threadIdx.x % 32, row = work.first_row + threadIdx.x / 32;
  if (row >= work.rows()) return;

  const T* q = p.q + work.offset(p.q_strides, row);
  const int keys = work.keys(row);
  float highest = MINUS_INFINITY, total = 0, sums[PER_LANE] = {};
  for (int first = 0; first < keys; first += 32) {
    // Each lane scores one key.
    const int key = first + lane;
    float score = key < keys ? 0 : MINUS_INFINITY;
    i64 value_at = -1;
    if (key < keys) {
      const i64 page = work.table[key / BLOCK_SIZE * p.entry_stride], token = key % BLOCK_SIZE;
      if (within(page, p.blocks)) {
        const T* k = p.k + page * p.k_strides.page + token * p.k_strides.token + work.kv_head * p.k_strides.head;
        value_at = page * p.v_strides.page + token * p.v_strides.token + work.kv_head * p.v_strides.head;
#pragma unroll 8
        for (int d = 0; d < DIM; ++d) {
          const i64 at = d / PER_VECTOR * p.k_strides.vector + d % PER_VECTOR * p.k_strides.element;
          score += to_float(q[d * p.q_strides.dim]) * to_float(k[at]);
        }
        score *= float(p.scale);
      } else {
        count_out_of_range();
      }
    }

    const float now_highest = fmaxf(highest, warp_max(score));
    const float weight = expf(score - now_highest), shrink = expf(highest - now_highest);
    highest = now_highest;
    total = total * shrink + weight;

    // Each lane sums its own elements of all 32 values.
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sums[i] *= shrink;
#pragma unroll 8
    for (int owner = 0; owner < 32; ++owner) {
      const i64 at = __shfl_sync(WARP, value_at, owner);
      const float share = __shfl_sync(WARP, weight, owner);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        const int d = 32 * i + lane;
        if (at >= 0 && d < DIM) sums[i] += share * to_float(p.v[at + d * p.v_strides.dim]);
      }
    }
  }

  total = warp_sum(total);
  T* out = p.out + work.offset(p.out_strides, row);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (32 * i + lane < DIM) round_into(out[32 * i + lane], keys > 0 ? sums[i] / total : 0);
  }
}
