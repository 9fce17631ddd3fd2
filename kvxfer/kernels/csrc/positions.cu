// With TOKENS, a thread finds one new token's request and position; without, one request's length.
// With PAGED, `lengths` are those of the last pages, and not of the whole requests.
#include "common.h"

struct Params {
#if TOKENS
  const APPEND_INDPTR_T* append_indptr;
#endif
#if PAGED
  const KV_INDPTR_T* kv_indptr;
#endif
  const LENGTHS_T* lengths;
#if TOKENS
  int *batch_indices, *positions;
  i64 append_indptr_stride;
#else
  int* seq_lens;
#endif
#if PAGED
  i64 kv_indptr_stride;
#endif
  i64 lengths_stride, count, requests, page_size;
};

INLINE i64 length_of(const Params& p, i64 request) {
  const i64 length = p.lengths[request * p.lengths_stride];
#if PAGED
  const KV_INDPTR_T* bounds = p.kv_indptr + request * p.kv_indptr_stride;
  const i64 pages = i64(bounds[p.kv_indptr_stride]) - bounds[0];
  return pages > 0 ? (pages - 1) * p.page_size + length : 0;
#else
  return length;
#endif
}

extern "C" __global__ void positions(const Params p) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= p.count) return;
  wait_for_previous_kernel();
  let_next_kernel_start();
#if TOKENS
  // Find the first entry above i: it ends the token's request.
  i64 low = 0, high = p.requests + 1, end = 0;
  while (low < high) {
    const i64 middle = (low + high) >> 1, entry = p.append_indptr[middle * p.append_indptr_stride];
    if (entry > i) {
      high = middle, end = entry;
    } else {
      low = middle + 1;
    }
  }
  const bool live = within(low - 1, p.requests);
  p.positions[i] = live ? length_of(p, low - 1) - (end - i) : -1;
  p.batch_indices[i] = live ? low - 1 : -1;
#else
  p.seq_lens[i] = length_of(p, i);
#endif
}
