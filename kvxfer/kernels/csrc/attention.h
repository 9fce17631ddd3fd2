// What the attention kernels share: their arguments, and the rows that a thread block computes.
// A row is one query of one head. The GROUP heads that share a KV head are neighbouring rows, so
// that they also share its loads.
#pragma once
#include "common.h"
#include "fp8.h"

using T = ELEMENT_T;
using Cached = CACHE_T;
constexpr int HEADS = KV_HEADS * GROUP;

// The values of K_SCALES and V_SCALES, which say what each tensor of scales holds.
enum Scales { NO_TENSOR, BY_HEAD, BY_TOKEN };

struct ScaleStrides {
  i64 page, token, head;
};

// Along the axis of a tensor map that runs over both blocks and heads.
struct SlabSteps {
  i64 block, head;
};

struct Params {
  const CU_QUERY_LENS_T* cu_query_lens;
  const BLOCK_TABLES_T* block_tables;
  const CONTEXT_LENS_T* context_lens;
  const float *k_scales, *v_scales;
  float* lse;  // contiguous, as `out` is
  const T* q;
  const Cached *k, *v;
  T* out;
  void* scratch;  // the partial results of splits, or a schedule
  double scale, v_scale;
  i64 cu_query_lens_stride, table_stride, entry_stride, context_lens_stride;
  RowStrides q_strides;
  struct {
    i64 page, token, head, vector, element;
  } k_strides;  // a vector is 16 bytes
  PoolStrides v_strides;
  ScaleStrides k_scale_strides, v_scale_strides;
  i64 tokens, requests, blocks, longest_context, window;
  i64 splits;    // of each context
  i64 capacity;  // of a schedule
  SlabSteps k_steps, v_steps;
};

// Of a row whose weights, 2^(score - base), add up to `total`.
INLINE float log_sum_exp(float base, float total) { return (base + log2f(total)) * LN_2; }

// The tokens before the first request and after the last count as two more requests, numbered -1
// and `requests`, without context. Higher numbers have no queries.
struct Request {
  int number, first_token, queries, context;

  INLINE int rows() const { return queries * GROUP; }
  INLINE int tiles(u32 tile_rows) const { return (rows() + tile_rows - 1) / tile_rows; }
};

INLINE Request read_request(const Params& p, int number, bool count_faults) {
  i64 start = number < 0 ? 0 : p.tokens, end = p.tokens, context = 0;
  if (within(number, p.requests + 1)) start = p.cu_query_lens[number * p.cu_query_lens_stride];
  if (number < p.requests) end = p.cu_query_lens[(number + 1) * p.cu_query_lens_stride];
  if (within(number, p.requests)) context = p.context_lens[number * p.context_lens_stride];

  const int first_token = min(max(start, 0ll), p.tokens);
  const int queries = max(int(min(max(end, 0ll), p.tokens)) - first_token, 0);
  const bool fits = within(context, p.longest_context + 1);
  if (count_faults && (start != first_token || end != start + queries || (queries > 0 && !fits)))
    count_out_of_range();
  return {number, first_token, queries, fits ? int(context) : 0};
}

// A tile of a request's rows.
struct Work : Request {
  int kv_head, first_row;

  // A row sees the keys from `first_key` up to `end_key`, which may be none.
  INLINE int end_key(int row) const { return context - queries + 1 + int(u32(row) / GROUP); }
  INLINE int first_key(const Params& p, int row) const {
    return WINDOW ? max(end_key(row) - int(p.window), 0) : 0;
  }
  INLINE int last_row(int tile_rows) const { return min(first_row + tile_rows, rows()) - 1; }

  INLINE const BLOCK_TABLES_T* table(const Params& p) const {
    return p.block_tables + number * p.table_stride;
  }

  INLINE i64 offset(const RowStrides& strides, u32 row) const {
    return i64(first_token + row / GROUP) * strides.token +
           i64(kv_head * GROUP + row % GROUP) * strides.head;
  }

  template <class Strides>
  INLINE i64 in_pool(const Strides& strides, i64 page, u32 token) const {
    return page * strides.page + token * strides.token + kv_head * strides.head;
  }

  INLINE i64 out_row(u32 row) const { return offset({HEADS, 1}, row); }

  // What turns a score into a power of 2, and what multiplies a result.
  INLINE float score_scale(const Params& p) const {
    const float own = K_SCALES == BY_HEAD ? p.k_scales[kv_head * p.k_scale_strides.head] : 1;
    const float scale = float(p.scale) * LOG2_E * own;
    return scale == 0 ? 1e-37f : scale;  // zero would turn a hidden key's minus infinity into NaN
  }

  INLINE float value_scale(const Params& p) const {
    if (sizeof(Cached) > 1) return 1;
    return V_SCALES == BY_HEAD ? p.v_scales[kv_head * p.v_scale_strides.head] : float(p.v_scale);
  }
};

// Finds the tile of that number. The host does not know the requests' lengths, so each warp counts
// tiles up to its own, 32 requests at a time. False if there is no tile left.
template <int ROWS>
INLINE bool find_work(const Params& p, int tile, int kv_head, Work& work) {
  const int lane = threadIdx.x % 32;
  for (int base = -1; base <= p.requests; base += 32) {
    const Request request = read_request(p, base + lane, true);
    int tiles_so_far = request.tiles(ROWS);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(WARP, tiles_so_far, distance);
      if (lane >= distance) tiles_so_far += before;
    }
    if (const u32 reached = __ballot_sync(WARP, tiles_so_far > tile)) {
      const int owner = __ffs(reached) - 1;
      const auto owners = [&](int x) { return __shfl_sync(WARP, x, owner); };
      // A request's last rows see the most keys, so they start first.
      work = {{base + owner, owners(request.first_token), owners(request.queries),
               owners(request.context)},
              kv_head,
              (owners(tiles_so_far) - 1 - tile) * ROWS};
      return true;
    }
    tile -= __shfl_sync(WARP, tiles_so_far, 31);
  }
  return false;
}
