// Joins the partial results of up to 32 splits of a context. A thread block takes one row.
#include "attention.h"
#include "partial.h"

extern "C" __global__ void merge(const __grid_constant__ Params p) {
  const Partial* partials = static_cast<const Partial*>(p.scratch) + blockIdx.x * p.splits;
  const int lane = threadIdx.x % 32, dim = min(int(threadIdx.x), V_DIM - 1);
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Each lane weighs one split.
  float own_base = MINUS_INFINITY, own_total = 0;
  if (lane < p.splits) own_base = partials[lane].base, own_total = partials[lane].total;
  const float base = warp_max(own_base);
  const float weight = own_total == 0 ? 0 : fast_exp2(own_base - base);
  const float total = warp_sum(weight * own_total);

  float sum = 0;
#pragma unroll
  for (int split = 0; split < 32; ++split) {
    const float share = __shfl_sync(WARP, weight, split);
    sum += share * (share == 0 ? 0 : partials[split].sums[dim]);
  }
  if (threadIdx.x < V_DIM)
    round_into(p.out[i64(blockIdx.x) * V_DIM + dim], total == 0 ? 0 : sum / total);
  if (LSE && threadIdx.x == 0) p.lse[blockIdx.x] = log_sum_exp(base, total);
}
