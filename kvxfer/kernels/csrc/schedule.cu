// Orders a batch's tiles, so that all multiprocessors finish together. A thread block lists those
// of one request.
//
// - Long work goes first: requests by the keys that they see, and within one its last rows.
// - Thin requests, which have few rows, are bound by memory, and the others by arithmetic. Their
//   tiles alternate, so that both limits are used at once.
// - A request's heads go in sections whose K and V stay in L2 while its tiles read them.
#include "schedule.h"

constexpr int THREADS = 256;
constexpr i64 SECTION_BYTES = 16 << 20;

INLINE bool is_thin(const Request& request) { return request.rows() <= 64; }
INLINE int reach(const Params& p, const Request& request) {
  return WINDOW ? min(i64(request.context), p.window) : request.context;
}

extern "C" __global__ void __launch_bounds__(THREADS) schedule(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Request own = read_request(p, int(blockIdx.x) - 1, threadIdx.x == 0);

  // Each warp counts the tiles of this kind, those of them that go earlier, and the others.
  u32 alike = 0, earlier = 0, others = 0;
  for (int number = int(threadIdx.x % 32) - 1; number <= p.requests; number += 32) {
    const Request request = read_request(p, number, false);
    const int tiles = KV_HEADS * request.tiles(ROWS), longer = reach(p, request) - reach(p, own);
    if (is_thin(request) != is_thin(own)) {
      others += tiles;
    } else {
      alike += tiles;
      if (longer > 0 || (longer == 0 && number < own.number)) earlier += tiles;
    }
  }
  alike = __reduce_add_sync(WARP, alike), earlier = __reduce_add_sync(WARP, earlier),
  others = __reduce_add_sync(WARP, others);

  // Requests overlap only if their bounds are wrong, and then they may not fit.
  Schedule& schedule = *static_cast<Schedule*>(p.scratch);
  if (blockIdx.x == 0 && threadIdx.x == 0)
    schedule.taken = 0, schedule.length = min(i64(alike) + others, p.capacity);

  const u32 tiles = own.tiles(ROWS);
  const i64 head_bytes = i64(max(reach(p, own), 1)) * (K_DIM + V_DIM) * sizeof(Cached);
  u32 section = KV_HEADS;
  while (section > 1 && (KV_HEADS % section != 0 || section * head_bytes > SECTION_BYTES))
    --section;
  for (u32 i = threadIdx.x; i < KV_HEADS * tiles; i += THREADS) {
    const u32 rank = earlier + i, place = rank + min(rank + !is_thin(own), others);
    const int kv_head = i / (section * tiles) * section + i % section,
              tile = tiles - 1 - i / section % tiles;
    if (place < p.capacity) schedule.tiles[place] = {own, kv_head, tile * ROWS};
  }
}
