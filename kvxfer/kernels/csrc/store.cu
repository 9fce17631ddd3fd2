// Copies rows of K and V to slots of their pools. A thread moves one vector of each.
// With APPEND a row's slot comes from its request's pages, otherwise from `indices`.
#include "common.h"

// Strides are in bytes, and the last steps from vector to vector.
struct Strides {
  RowStrides rows;
  PoolStrides pool;
};

struct Params {
#if APPEND
  const BATCH_INDICES_T* batch_indices;
  const POSITIONS_T* positions;
  const KV_INDICES_T* kv_indices;
  const KV_INDPTR_T* kv_indptr;
  const void* kv_last_page_len;
#else
  const INDICES_T* indices;
#endif
  const u8 *k, *v;
  u8 *k_pool, *v_pool;
#if APPEND
  i64 batch_indices_stride, positions_stride, kv_indices_stride, kv_indptr_stride, unused_stride;
  i64 requests, listed_pages;
#else
  i64 indices_stride;
#endif
  i64 tokens, slots;
  Strides k_strides, v_strides;
};

#if APPEND
// The way from a row to its slot: three loads, each of which needs the one before.
class Path {
  const BATCH_INDICES_T* const request_at;
  const POSITIONS_T* const position_at;
  const KV_INDPTR_T *start_at, *end_at;
  const KV_INDICES_T* page_at;
  BATCH_INDICES_T request;
  POSITIONS_T position;
  KV_INDPTR_T start, end;
  KV_INDICES_T page;

 public:
  INLINE Path(const Params& p, i64 token)
      : request_at(p.batch_indices + token * p.batch_indices_stride),
        position_at(p.positions + token * p.positions_stride) {}

  // A negative slot is padding, and one of `p.slots` is out of range.
  INLINE i64 walk(const Params& p) {
    request = *request_at, position = *position_at;
    if (!within(request, p.requests)) return request < 0 ? -1 : p.slots;
    start_at = p.kv_indptr + request * p.kv_indptr_stride, end_at = start_at + p.kv_indptr_stride;
    start = *start_at, end = *end_at;
    const u64 entry = start + u64(position) / K_PAGE_SIZE;
    if ((start | end | position) < 0 || entry >= u64(min(i64(end), p.listed_pages))) return p.slots;
    page_at = p.kv_indices + entry * p.kv_indices_stride;
    page = *page_at;
    if (!within(page, p.slots / K_PAGE_SIZE)) return p.slots;
    return i64(page) * K_PAGE_SIZE + u64(position) % K_PAGE_SIZE;
  }

  // After a walk that found a slot: would another find the same? These loads all go at once.
  INLINE bool unchanged() const {
    return ((request ^ *request_at) | (position ^ *position_at) | (start ^ *start_at) |
            (end ^ *end_at) | (page ^ *page_at)) == 0;
  }
};
#endif

// This thread's vector of a row of K, or of V.
template <int BYTES, int HEADS, int VECTORS, int PAGE_SIZE>
struct RowVector {
  bool exists;
  const u8* from;
  u8* to;
  Vector<u8, BYTES> data;

  INLINE void locate(const u8* rows, u8* pool, const Strides& s, i64 token, int vector) {
    const u32 head = u32(vector) / VECTORS, dim = u32(vector) % VECTORS;
    exists = vector < HEADS * VECTORS;
    from = rows + token * s.rows.token + head * s.rows.head + dim * s.rows.dim;
    to = pool + head * s.pool.head + dim * s.pool.dim;
    if (exists) prefetch(from);
  }
  INLINE void read() {
    if (exists) data = load<BYTES>(from);
  }
  INLINE void write(const Strides& s, i64 slot) {
    if (exists) save(to + slot_offset<PAGE_SIZE>(s.pool, slot), data);
  }
};

extern "C" __global__ void store(const Params p) {
  constexpr int K_ROW = K_HEADS * K_VECTORS, V_ROW = V_HEADS * V_VECTORS;
  constexpr int ROW = K_ROW > V_ROW ? K_ROW : V_ROW;
  const u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 token = item / ROW;
  const int vector = item % ROW;
  if (token >= p.tokens) return;
  RowVector<K_BYTES, K_HEADS, K_VECTORS, K_PAGE_SIZE> k;
  RowVector<V_BYTES, V_HEADS, V_VECTORS, V_PAGE_SIZE> v;
  k.locate(p.k, p.k_pool, p.k_strides, token, vector);
  v.locate(p.v, p.v_pool, p.v_strides, token, vector);
#if APPEND
  // The tables seldom come from the kernel just before, so walk them while that one ends.
  Path path(p, token);
  let_next_kernel_start();
  i64 slot = path.walk(p);
  wait_for_previous_kernel();
  k.read();
  v.read();
  if (!within(slot, p.slots) || !path.unchanged()) slot = path.walk(p);
#else
  wait_for_previous_kernel();
  let_next_kernel_start();
  k.read();
  v.read();
  const i64 slot = p.indices[token * p.indices_stride];
#endif
  if (within(slot, p.slots)) {
    k.write(p.k_strides, slot);
    v.write(p.v_strides, slot);
  } else if (slot >= 0 && vector == 0) {
    count_out_of_range();
  }
}
