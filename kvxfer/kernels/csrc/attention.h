// What both attention kernels share: their arguments, and which rows a thread block computes.
// A row is one query of one head. The GROUP heads that share a KV head are neighbouring rows, so
// that they also share its loads.
#pragma once
#include "common.h"

using T = ELEMENT_T;

struct Params {
  const CU_QUERY_LENS_T* cu_query_lens;
  const BLOCK_TABLES_T* block_tables;
  const CONTEXT_LENS_T* context_lens;
  const T *q, *k, *v;
  T* out;  // with SPLIT, the partial results
  double scale;
  i64 cu_query_lens_stride, table_stride, entry_stride, context_lens_stride;
  RowStrides q_strides;
  struct { i64 page, token, head, vector, element; } k_strides;  // a vector is 16 bytes
  PoolStrides v_strides;
  RowStrides out_strides;
  i64 tokens, requests, blocks, longest_context, splits;
};

struct Work {
  int kv_head, split, first_token, queries, context, first_row;
  const BLOCK_TABLES_T* table;

  INLINE int rows() const { return queries * GROUP; }

  // The number of keys that a row sees; none if that is zero or less.
  INLINE int keys(int row) const { return context - queries + 1 + int(u32(row) / GROUP); }

  INLINE i64 offset(const RowStrides& strides, u32 row) const {
    return i64(first_token + row / GROUP) * strides.token + i64(kv_head * GROUP + row % GROUP) * strides.head;
  }
};

// Requests are cut into tiles of ROWS rows. The host does not know their lengths, so each warp
// counts tiles up to its own, 32 requests at a time. The tokens before the first request and after
// the last count as two more requests, without context. False if there is no tile left.
template <int ROWS>
INLINE bool find_work(const Params& p, u32 splits, Work& work) {
  const int lane = threadIdx.x % 32;
  int tile = blockIdx.x / KV_HEADS / splits;
  work.split = blockIdx.x / KV_HEADS % splits;
  work.kv_head = blockIdx.x % KV_HEADS;
  for (int base = -1; base <= p.requests; base += 32) {
    const int request = base + lane;
    i64 start = request < 0 ? 0 : p.tokens, end = p.tokens, context = 0;
    if (within(request, p.requests + 1)) start = p.cu_query_lens[request * p.cu_query_lens_stride];
    if (request < p.requests) end = p.cu_query_lens[(request + 1) * p.cu_query_lens_stride];
    if (within(request, p.requests)) context = p.context_lens[request * p.context_lens_stride];

    const int first_token = min(max(start, 0ll), p.tokens);
    const int queries = max(int(min(max(end, 0ll), p.tokens)) - first_token, 0);
    const bool fits = within(context, p.longest_context + 1);
    if (start != first_token || end != start + queries || (queries > 0 && !fits)) count_out_of_range();

    int tiles_so_far = (u32(queries) * GROUP + ROWS - 1) / ROWS;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(WARP, tiles_so_far, distance);
      if (lane >= distance) tiles_so_far += before;
    }
    if (const u32 reached = __ballot_sync(WARP, tiles_so_far > tile)) {
      const int owner = __ffs(reached) - 1;
      work.first_token = __shfl_sync(WARP, first_token, owner);
      work.queries = __shfl_sync(WARP, queries, owner);
      work.context = __shfl_sync(WARP, fits ? int(context) : 0, owner);
      // A request's last rows see the most keys, so they start first.
      work.first_row = (__shfl_sync(WARP, tiles_so_far, owner) - 1 - tile) * ROWS;
      work.table = p.block_tables + (base + owner) * p.table_stride;
      return true;
    }
    tile -= __shfl_sync(WARP, tiles_so_far, 31);
  }
  return false;
}
