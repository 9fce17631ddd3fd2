// Paged attention on tensor cores, for any GPU and cache. Four warps compute 64 rows. K and V pass,
// 64 keys at a time and in turn, through a ring of STAGES tiles in shared memory, which all threads
// fill ahead of use.
#include "fetcher.h"
#include "softmax.h"

constexpr int THREADS = 128, ROWS = 64;
// With two stages, the first always holds K and the second V.
constexpr int STAGE_BYTES = STAGES == 2 || K_BYTES > V_BYTES ? K_BYTES : V_BYTES;
constexpr int SCALES_AT = Q_BYTES + (STAGES == 2 ? K_BYTES + V_BYTES : STAGES * STAGE_BYTES);

extern __shared__ __align__(1024) u8 shared[];

INLINE void share_tile() {
#if ARCH == 90
  show_writes_to_wgmma();
#endif
  __syncthreads();
}

// Runs `fetch` beside the product where the hardware allows, and otherwise before it.
template <class Start, class Fetch>
INLINE void overlap(Start start, Fetch fetch) {
  if (ARCH == 90)
    start(), fetch();
  else
    fetch(), start();
}

// Heads up to 128 leave room for three thread blocks on a multiprocessor, which hide each other's
// waits.
extern "C" __global__ void __launch_bounds__(THREADS, STAGES == 3 ? 3 : 1)
    attention(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const u32 splits = SPLIT ? p.splits : 1, share_of_tile = blockIdx.x / V_PARTS / KV_HEADS;
  const int v_column = blockIdx.x % V_PARTS * 64 * V_PANELS, split = share_of_tile % splits;
  Work work;
  if (!find_work<ROWS>(p, share_of_tile / splits, blockIdx.x / V_PARTS % KV_HEADS, work)) return;

  const Share share(p, work, ROWS, split, splits);
  const int first_row = work.first_row + 16 * own_warp();
  const u32 queries = __cvta_generic_to_shared(shared), ring = queries + Q_BYTES,
            scales = queries + SCALES_AT;

  Fetcher<true> fetcher(p, work, share, v_column);
  if (share.first < share.end) fetch_queries<THREADS>(p, work, work.first_row, queries);
#pragma unroll
  for (int i = 0; i < STAGES; ++i) fetcher.fetch(i % 2, ring + i * STAGE_BYTES, scales);

  // After each barrier, all warps are done with the previous tile, and it can be filled again.
  Softmax softmax{work.score_scale(p)};
  Sums sums = {};
  Weights weights = {};
  const bool has_rows = first_row < work.rows();
  u32 tile = ring, previous = ring;
  const auto advance = [&] {
    previous = tile;
    tile = tile == ring + (STAGES - 1) * STAGE_BYTES ? ring : tile + STAGE_BYTES;
  };
  for (int key = share.first; key < share.end; key += 64) {
    Scores scores;
    if (key == share.first)
      wait_for_copies<STAGES - 1>();
    else
      wait_for_copies<STAGES - 2>();
    fetcher.settle_keys(tile);
    share_tile();
    overlap([&] { start_scores(scores, queries, tile); },
            [&] {
              if (key > share.first) fetcher.fetch(STAGES % 2 == 0, previous, scales);
            });
    finish(scores);
    advance();

    if (has_rows) {
      softmax.step<false>(scores, weights, sums, p, work, first_row, key,
                          shared + SCALES_AT + fetcher.scales_offset(key));
    }

    wait_for_copies<STAGES - 2>();
    fetcher.settle_values(tile, key);
    share_tile();
    overlap([&] { start_sums(sums, weights, tile); },
            [&] { fetcher.fetch(STAGES % 2 == 1, previous, scales); });
    finish(sums);
    advance();
  }
  if (fetcher.met_a_bad_block) count_out_of_range();
  if (!has_rows) return;
  if (SPLIT)
    softmax.write_partial(sums, p, work, first_row, split, v_column);
  else
    softmax.write(sums, p, work, first_row, v_column);
}
