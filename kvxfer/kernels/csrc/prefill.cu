// Paged attention for batches with many queries, on Hopper, after FlashAttention 3. One thread
// block stays on each multiprocessor, and takes tiles from the list that schedule.cu made.
//
// Its first warpgroup only loads: a warp each for K and V, two for Q. The others, the consumers,
// compute 64 rows each. They take turns at the tensor cores, and each runs the softmax of one tile
// of keys while its product with the previous values is under way.
#include "pipe.h"
#include "schedule.h"
#include "softmax.h"

constexpr int THREADS = 128 * (1 + CONSUMERS), CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int BOXES = KEYS / BOX;  // a box is BOX tokens of one block, which one copy takes

extern __shared__ __align__(1024) u8 shared[];

struct Pipes {
  using Q = Pipe<1, CONSUMERS * Q_BYTES, 32>;
  using K = Pipe<K_STAGES, K_BYTES, 1>;
  using V = Pipe<V_STAGES, V_BYTES, 1>;
  using Works = Pipe<2, 32, 32>;
  static constexpr int WORKS_AT = Q::BYTES + K::BYTES + V::BYTES,
                       BARRIERS_AT = WORKS_AT + Works::BYTES;

  const u32 start = __cvta_generic_to_shared(shared), barriers = start + BARRIERS_AT;
  Q q{start, barriers};
  K k{start + Q::BYTES, barriers + 64};
  V v{start + Q::BYTES + K::BYTES, barriers + 128};
  Works works{start + WORKS_AT, barriers + 192};
  const Barrier edge_landed{barriers + 256};

  INLINE Work& work_at(u32 slot) const { return *reinterpret_cast<Work*>(shared + (slot - start)); }

  // False after the last.
  INLINE bool next(Work& work) {
    // By shuffles, as in `own_warp`.
    const int field = reinterpret_cast<const int*>(&work_at(works.wait()))[threadIdx.x % 8];
    const auto at = [&](int i) { return __shfl_sync(WARP, field, i); };
    work = {{at(0), at(1), at(2), at(3)}, at(4), at(5)};
    works.release();
    return work.queries > 0;
  }
};

// The keys that a tile's rows see, up to `end`. They come in steps of KEYS from `first`, the start
// of a box, and in one step of zeros if there are none.
struct Keys {
  int first, end, steps;

  INLINE Keys(const Params& p, const Work& work)
      : first(u32(work.first_key(p, work.first_row)) / BOX * BOX),
        end(work.end_key(work.last_row(ROWS))),
        steps(u32(max(end - first, 1) + KEYS - 1) / KEYS) {}
};

// Each lane looks up one box's slab, which is its head in its block. A box that is not needed, or
// is in a block out of range, gets one outside the tensor, and so arrives as zeros.
INLINE int own_slab(const Params& p, const Work& work, const Keys& keys, int first_key,
                    const SlabSteps& steps) {
  const int lane = threadIdx.x % 32, key = first_key + lane * BOX;
  if (lane >= BOXES || key >= keys.end) return -1;
  const i64 block = work.table(p)[u32(key) / BLOCK_SIZE * p.entry_stride];
  if (within(block, p.blocks))
    return u32(block) * u32(steps.block) + work.kv_head * u32(steps.head);
  count_out_of_range();
  return -1;
}

// A map's axes are: a panel's elements, eight tokens, panels, eights of tokens, and slabs. If a
// head ends inside a panel, they are: its elements, tokens, two of no use, and slabs. Then each
// panel is a copy of its own, which is slower but pads it with zeros.
template <int PANELS>
INLINE void copy_boxes(u32 tile, const TensorMap& map, int own_slab, int first_key,
                       Barrier landed) {
  const bool leader = elect_one();
  if (leader) landed.arrive_and_expect(PANELS * PANEL_BYTES);
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    const int slab = __shfl_sync(WARP, own_slab, box);
    const int token = BOX == BLOCK_SIZE ? 0 : u32(first_key + box * BOX) % BLOCK_SIZE;
    const u32 to = tile + box * BOX / 8 * NEXT_ROWS<PANELS>;
    if (leader && WHOLE_ROWS) copy_box(to, map, {0, 0, 0, token / 8, slab}, landed);
#pragma unroll
    for (int panel = 0; panel < PANELS && !WHOLE_ROWS; ++panel) {
      if (leader) copy_box(to + panel * NEXT_PANEL, map, {64 * panel, token, 0, 0, slab}, landed);
    }
  }
}

// This warp is the furthest ahead, so it also takes the tiles. It takes each as late as it can,
// which leaves the short ones at the end of the list to whoever is free.
INLINE void load_keys(const Params& p, const TensorMap& map, Pipes& pipes) {
  Schedule& schedule = *static_cast<Schedule*>(p.scratch);
  const bool leader = threadIdx.x % 32 == 0;
  for (int place = blockIdx.x;;) {
    const Work work = place < schedule.length ? schedule.tiles[place] : Work{};
    Work& slot = pipes.work_at(pipes.works.wait_for_room());
    if (leader) slot = work;
    pipes.works.publish();
    if (work.queries == 0) return;

    const Keys keys(p, work);
    for (int step = 0, key = keys.first; step < keys.steps; ++step, key += KEYS) {
      const int slab = own_slab(p, work, keys, key, p.k_steps);
      if (leader && step == keys.steps - 1) place = gridDim.x + atomicAdd(&schedule.taken, 1);
      copy_boxes<K_PANELS>(pipes.k.wait_for_room(), map, slab, key, pipes.k.filled());
      pipes.k.advance();
    }
    place = __shfl_sync(WARP, place, 0);
  }
}

INLINE void clear_rows(u32 tile, int begin, int end) {
  for (int row = begin + threadIdx.x % 32 / 8; row < end; row += 4) {
    const u32 at = tile + row / 8 * NEXT_ROWS<V_PANELS> + row % 8 * 128 + threadIdx.x % 8 * 16;
#pragma unroll
    for (int panel = 0; panel < V_PANELS; ++panel) save_shared(at + panel * NEXT_PANEL, {});
  }
}

// A box at the edge of a context or window brings unused slots with it. They may hold NaN, which a
// weight of zero would not cancel, so they are cleared before the consumers get the tile.
INLINE void load_values(const Params& p, const TensorMap& map, Pipes& pipes) {
  u32 edges = 0;
  for (Work work; pipes.next(work);) {
    const Keys keys(p, work);
    const int used_from = work.first_key(p, 0),
              loaded_until = u32(max(keys.end, 0) + BOX - 1) / BOX * BOX;
    for (int step = 0, key = keys.first; step < keys.steps; ++step, key += KEYS) {
      const int slab = own_slab(p, work, keys, key, p.v_steps);
      const int head = used_from - key, tail = work.context - key,
                tail_end = min(loaded_until - key, KEYS);
      const bool edge = head > 0 || tail < tail_end;
      const u32 tile = pipes.v.wait_for_room();
      copy_boxes<V_PANELS>(tile, map, slab, key, edge ? pipes.edge_landed : pipes.v.filled());
      if (!edge) {
        pipes.v.advance();
        continue;
      }
      pipes.edge_landed.wait(edges++ % 2);
      clear_rows(tile, 0, head);
      clear_rows(tile, tail, tail_end);
      show_writes_to_wgmma();
      pipes.v.publish();
    }
  }
}

INLINE void load_queries(const Params& p, Pipes& pipes) {
  for (Work work; pipes.next(work);) {
    const u32 tiles = pipes.q.wait_for_room();
    for (int i = 0; i < CONSUMERS && work.first_row + 64 * i < work.rows(); ++i) {
      fetch_queries<64>(p, work, work.first_row + 64 * i, tiles + i * Q_BYTES);
    }
    close_copy_group();
    wait_for_copies<0>();
    show_writes_to_wgmma();
    pipes.q.publish();
  }
}

// The consumers start their products in turn, so that one's softmax runs beside another's products.
struct Turns {
  const int consumer;
  const bool taken;  // only in tiles where all of them have rows

  INLINE void wait() const {
    if (taken) wait_at(1 + consumer, 256);
  }
  INLINE void pass() const {
    if (taken) arrive_at(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 256);
  }
};

INLINE void attend(const Params& p, const Work& work, int warp, Pipes& pipes) {
  const int consumer = warp / 4;
  const Keys keys(p, work);
  const Turns turns{consumer, work.first_row + ROWS - 64 < work.rows()};
  const int first_row = work.first_row + 16 * warp;
  Softmax softmax{work.score_scale(p)};
  Scores scores;
  Weights weights;
  Sums sums = {};

  const u32 q_tile = pipes.q.wait() + consumer * Q_BYTES;
#if Q_IN_REGISTERS
  u32 q[4 * K_STEPS];
#pragma unroll
  for (int step = 0; step < K_STEPS; ++step) load_left_operand(q + 4 * step, q_tile, step);
  pipes.q.release();
#else
  const u32 q = q_tile;
#endif

  const u32 first_keys = pipes.k.wait();
  turns.wait();
  start_scores(scores, q, first_keys);
  turns.pass();
  finish(scores);
  pipes.k.release();
  mask(scores, p, work, first_row, keys.first);
  softmax.weigh(scores);
  round_weights(weights, scores);

  if (keys.steps > 1) pipes.k.wait();
  for (int step = 1; step < keys.steps; ++step) {
    turns.wait();
    start_scores(scores, q, pipes.k.slot());
    start_sums(sums, weights, pipes.v.wait());
    turns.pass();
    finish<1>(scores);
    pipes.k.release();
    mask(scores, p, work, first_row, keys.first + step * KEYS);
    softmax.weigh(scores);
    // The assembler would move the softmax behind the wait for the sums. A branch that depends on
    // it keeps it here. The totals are never negative.
    if (step + 1 < keys.steps || softmax.totals[0] + softmax.totals[1] < 0) pipes.k.wait();
    finish(sums);
    pipes.v.release();
    if (softmax.base_moved) softmax.rescale(sums);
    round_weights(weights, scores);
  }
  if (!Q_IN_REGISTERS) pipes.q.release();

  start_sums(sums, weights, pipes.v.wait());
  finish(sums);
  pipes.v.release();
  softmax.write(sums, p, work, first_row, 0);
}

// A consumer without rows only lets the tiles pass.
INLINE void stand_by(const Params& p, const Work& work, Pipes& pipes) {
  pipes.q.wait(), pipes.q.release();
#pragma unroll 1
  for (int steps = Keys(p, work).steps; steps > 0; --steps) {
    pipes.k.wait(), pipes.k.release();
    pipes.v.wait(), pipes.v.release();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    prefill(const __grid_constant__ Params p, const __grid_constant__ TensorMap k_map,
            const __grid_constant__ TensorMap v_map) {
  const int warp = own_warp();
  Pipes pipes;
  if (threadIdx.x == 0) {
    prefetch_map(k_map), prefetch_map(v_map);
    pipes.q.init(2, CONSUMER_WARPS), pipes.k.init(1, CONSUMER_WARPS),
        pipes.v.init(1, CONSUMER_WARPS);
    pipes.works.init(1, CONSUMER_WARPS + 3);
    pipes.edge_landed.init(1);
    show_writes_to_wgmma();
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
    give_up_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0) load_keys(p, k_map, pipes);
    if (warp == 1) load_values(p, v_map, pipes);
    if (warp >= 2) load_queries(p, pipes);
  } else {
    take_registers<CONSUMERS == 2 ? 232 : 160>();
    const int consumer = warp / 4 - 1;
    if (consumer == CONSUMERS - 1) Turns{consumer, true}.pass();
    for (Work work; pipes.next(work);) {
      if (work.first_row + 64 * consumer < work.rows())
        attend(p, work, warp - 4, pipes);
      else
        stand_by(p, work, pipes);
    }
    if (consumer == 0) Turns{consumer, true}.wait();
  }
}
