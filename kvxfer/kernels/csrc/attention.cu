// Paged attention on tensor cores, with the online softmax of FlashAttention.
// Four warps compute 64 rows. K and V pass, 64 keys at a time and in turn, through a ring of STAGES
// tiles in shared memory, which all threads fill ahead of use.
// With SPLIT, several thread blocks share a row's keys, and merge.cu joins what they found.
#include "attention.h"
#include "partial.h"
#include "tiles.h"

constexpr int THREADS = 128, ROWS = 64, VECTORS = DIM / 8;

// Copies the next 64 keys or values into a tile. What lies beyond the context, beyond the head or
// in a block out of range becomes zeros: it may hold NaN, which a weight of zero would not cancel.
class Fetcher {
  // A thread copies parts of OWN neighbouring keys, and each RUN of them lies in one block.
  // Lanes lie along whichever axis is contiguous.
  static constexpr int OWN = PACKED ? 1 : 4;
  static constexpr int RUN = BLOCK_SIZE % OWN == 0 ? OWN : 1, RUNS = OWN / RUN;
  static constexpr int SPREAD = PACKED ? THREADS / 64 : 8;  // threads that share a key

  const Params& p;
  const Work& work;
  const int keys;
  const u32 row = PACKED ? threadIdx.x % 64 : threadIdx.x / 8 * OWN;
  const u32 column = PACKED ? threadIdx.x / 64 : threadIdx.x % 8;
  int key;
  BLOCK_TABLES_T pages[RUNS];

  INLINE void look_up() {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      // A packed vector of V holds eight keys, so it is needed if its first is.
      const int first = PACKED ? key & ~7 : key + run * RUN;
      pages[run] = first < keys ? work.table[u32(first) / BLOCK_SIZE * p.entry_stride] : 0;
    }
  }

  template <class Strides>
  INLINE void copy_rows(u32 tile, const T* pool, const Strides& strides, i64 vector_stride) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const u32 first = key + run * RUN;
      const int present = within(pages[run], p.blocks) ? keys - int(first) : 0;
      const T* from = pool + pages[run] * strides.page + first % BLOCK_SIZE * strides.token +
                      work.kv_head * strides.head + column * vector_stride;
#pragma unroll
      for (int i = 0; i < RUN; ++i, from += strides.token) {
#pragma unroll
        for (int ahead = 0; ahead < 8 * PANELS; ahead += SPREAD) {
          const bool real = i < present && (DIM % 64 == 0 || column + ahead < VECTORS);
          const u32 to = tile_offset(row + run * RUN + i, column + ahead % 8) + ahead / 8 * PANEL_BYTES;
          copy_async(tile + to, from + ahead * vector_stride, real ? 16 : 0);
        }
      }
    }
  }

  INLINE void copy_packed_values(u32 tile) {
    const u32 first = key & ~7, dim = 8 * column + row % 8;
    const int present = within(pages[0], p.blocks) ? min(max(keys - int(first), 0), 8) : 0;
    const T* from = p.v + pages[0] * p.v_strides.page + first % BLOCK_SIZE +
                    work.kv_head * p.v_strides.head + dim * p.v_strides.dim;
#pragma unroll
    for (int ahead = 0; ahead < 64 * PANELS; ahead += 8 * SPREAD) {
      const bool real = DIM % 64 == 0 || dim + ahead < DIM;
      copy_async(tile + tile_offset(dim, row / 8) + ahead * 128, from + ahead * p.v_strides.dim,
                 real ? 2 * present : 0);
    }
  }

 public:
  INLINE Fetcher(const Params& p, const Work& work, int first_key, int keys)
      : p(p), work(work), keys(keys), key(first_key + row) {
    look_up();
  }

  // Call with false and true in turn. Each call is one group of copies, even after the last key.
  INLINE void fetch(bool values, u32 tile) {
    if (key - int(row) < keys) {
      if (!values) {
        copy_rows(tile, p.k, p.k_strides, PACKED ? p.k_strides.vector : 8);
      } else {
        if (PACKED) copy_packed_values(tile); else copy_rows(tile, p.v, p.v_strides, 8);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) bad |= !within(pages[run], p.blocks);
        key += 64;
        look_up();
      }
    }
    close_copy_group();
  }

  bool bad = false;
};

INLINE void fetch_queries(const Params& p, const Work& work, u32 tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x / 8 + i * THREADS / 8;
    const T* from = p.q + work.offset(p.q_strides, work.first_row + row);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int vector = 8 * panel + threadIdx.x % 8;
      const bool real = work.first_row + row < work.rows() && vector < VECTORS;
      copy_async(tile + tile_offset(row, vector), from + 8 * vector, real ? 16 : 0);
    }
  }
}

template <int GROUPS_LEFT>
INLINE void wait_for_tile() {
  wait_for_copies<GROUPS_LEFT>();
#if WGMMA
  show_copies_to_wgmma();
#endif
  __syncthreads();
}

INLINE int own_row(int half) { return threadIdx.x / 32 * 16 + 8 * half + threadIdx.x % 32 / 4; }

INLINE void hide_later_keys(float (&scores)[32], const Work& work, int first_key) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int visible = work.keys(work.first_row + own_row(half)) - first_key - threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 2 * 8 + i % 2 >= visible) scores[i / 2 * 4 + 2 * half + i % 2] = MINUS_INFINITY;
    }
  }
}

// A lane's share of two rows, eight apart.
struct Softmax {
  float sums[32 * PANELS] = {};
  float highest[2] = {MINUS_INFINITY, MINUS_INFINITY}, totals[2] = {};

  // Turns scores into weights, and rescales what has been summed so far to match.
  INLINE void weigh(float (&scores)[32], float scale, u32 (&weights)[16]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = highest[half];
#pragma unroll
      for (int i = 2 * half; i < 32; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
      top = fmaxf(top, __shfl_xor_sync(WARP, top, 2));
      const float base = top == MINUS_INFINITY ? 0 : top;
      const float shrink = fast_exp2((highest[half] - base) * scale), shift = -base * scale;
      highest[half] = top;
      totals[half] *= shrink;
#pragma unroll
      for (int i = 2 * half; i < 32; i += 4) {
        const float left = fast_exp2(fmaf(scores[i], scale, shift));
        const float right = fast_exp2(fmaf(scores[i + 1], scale, shift));
        totals[half] += left + right;
        weights[i / 2] = pack(T{}, left, right);
      }
#pragma unroll
      for (int i = 2 * half; i < 32 * PANELS; i += 4) sums[i] *= shrink, sums[i + 1] *= shrink;
    }
  }

  INLINE float row_total(int half) const {
    const float total = totals[half] + __shfl_xor_sync(WARP, totals[half], 1);
    return total + __shfl_xor_sync(WARP, total, 2);
  }

  // A split's result, for merge.cu.
  INLINE void write_partial(const Params& p, const Work& work, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = row_total(half);
      const int row = work.first_row + own_row(half);
      if (row >= work.rows()) continue;
      const i64 out_row = work.offset({KV_HEADS * GROUP, 1}, row);
      Partial<DIM>& partial = reinterpret_cast<Partial<DIM>*>(p.out)[out_row * p.splits + work.split];
      if (threadIdx.x % 4 == 0) partial.highest = highest[half] * scale, partial.total = total;
      if (total == 0) continue;
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        const float* pair = sums + 4 * vector + 2 * half;
        save(partial.sums + 8 * vector + threadIdx.x % 4 * 2, Vector<float, 2>{pair[0], pair[1]});
      }
    }
  }

  // Goes through the warp's own rows of `tile`, to write whole vectors.
  INLINE void write(const Params& p, const Work& work, u8* tile) {
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = row_total(half);
      const float share = total == 0 ? 0 : __fdividef(1, total);
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        const float* pair = sums + 4 * vector + 2 * half;
        u8* to = tile + tile_offset(own_row(half), vector) + lane % 4 * 4;
        *reinterpret_cast<u32*>(to) = pack(T{}, pair[0] * share, pair[1] * share);
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = warp_row + 4 * i + lane / 8;
      uint4* out = reinterpret_cast<uint4*>(p.out + work.offset(p.out_strides, work.first_row + row));
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const int vector = 8 * panel + lane % 8;
        if (work.first_row + row < work.rows() && vector < VECTORS) {
          out[vector] = *reinterpret_cast<uint4*>(tile + tile_offset(row, vector));
        }
      }
    }
  }
};

extern __shared__ __align__(1024) u8 shared[];

// Heads up to 128 leave room for three thread blocks on a multiprocessor, which hide each other's waits.
extern "C" __global__ void __launch_bounds__(THREADS, PANELS <= 2 ? 3 : 1)
    attention(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Work work;
  if (!find_work<ROWS>(p, SPLIT ? p.splits : 1, work)) return;

  int begin = 0, end = work.keys(min(work.first_row + ROWS, work.rows()) - 1);
  if (SPLIT) {
    const int share = 64 * max((max(end, 1) - 1) / (64 * int(p.splits)) + 1, 4);
    begin = work.split * share;
    end = min(end, begin + share);
  }
  const u32 queries = __cvta_generic_to_shared(shared), ring = queries + TILE_BYTES;
  const float scale = float(p.scale) * 1.44269504f;  // for powers of 2

  Fetcher fetcher(p, work, begin, end);
  if (begin < end) fetch_queries(p, work, queries);
#pragma unroll
  for (int i = 0; i < STAGES; ++i) fetcher.fetch(i % 2, ring + i * TILE_BYTES);

  // After each barrier, all warps are done with the previous tile, and it can be filled again.
  Softmax softmax;
  u32 tile = ring, previous = ring;
  const auto advance = [&] {
    previous = tile;
    tile = tile == ring + (STAGES - 1) * TILE_BYTES ? ring : tile + TILE_BYTES;
  };
  for (int key = begin; key < end; key += 64) {
    float scores[32];
    if (key == begin) wait_for_tile<STAGES - 1>(); else wait_for_tile<STAGES - 2>();
    multiply_keys(scores, queries, tile, [&] {
      if (key > begin) fetcher.fetch(STAGES % 2 == 0, previous);
    });
    advance();

    u32 weights[16];
    if (key + 64 > work.keys(work.first_row)) hide_later_keys(scores, work, key);
    softmax.weigh(scores, scale, weights);

    wait_for_tile<STAGES - 2>();
    multiply_values(softmax.sums, weights, tile, [&] { fetcher.fetch(STAGES % 2 == 1, previous); });
    advance();
  }
  if (fetcher.bad) count_out_of_range();
  if (SPLIT) softmax.write_partial(p, work, scale); else softmax.write(p, work, shared);
}
