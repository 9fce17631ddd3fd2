// Joins the partial results of up to 32 splits of a context. A thread block takes one row.
#include "common.h"
#include "partial.h"

struct Params {
  const Partial<DIM>* partials;
  ELEMENT_T* out;
  i64 splits;
};

extern "C" __global__ void merge(const Params p) {
  const Partial<DIM>* partials = p.partials + blockIdx.x * p.splits;
  const int lane = threadIdx.x % 32, dim = min(int(threadIdx.x), DIM - 1);
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Each lane weighs one split.
  float own_highest = MINUS_INFINITY, own_total = 0;
  if (lane < p.splits) own_highest = partials[lane].highest, own_total = partials[lane].total;
  const float highest = warp_max(own_highest);
  const float weight = own_total == 0 ? 0 : fast_exp2(own_highest - highest);
  const float total = warp_sum(weight * own_total);

  float sum = 0;
#pragma unroll
  for (int split = 0; split < 32; ++split) {
    const float share = __shfl_sync(WARP, weight, split);
    sum += share * (share == 0 ? 0 : partials[split].sums[dim]);
  }
  if (threadIdx.x < DIM) round_into(p.out[i64(blockIdx.x) * DIM + dim], total == 0 ? 0 : sum / total);
}
