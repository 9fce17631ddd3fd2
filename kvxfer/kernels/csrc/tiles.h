// Attention's two matrix products, on tiles in shared memory.
//
// A tile of Q has 64 rows, and one of K or V has KEYS. Each is stored as panels of 64 columns. The
// eight 16-byte vectors of a panel's row are permuted by the row's number, which avoids bank
// conflicts and is the "128-byte swizzle" that Hopper's wgmma reads. Packed V is transposed: a
// panel is 64 elements of a head by 64 keys.
//
// With WHOLE_ROWS, the panels of K and V take turns every eight rows. A run of keys is then one
// piece of shared memory, which one copy of the TMA can fill.
//
// Both kinds of instruction leave results in the same registers. A warp holds 16 rows; of each
// 8 columns j, a lane has [4j] and [4j + 1] in row lane / 4, and [4j + 2] and [4j + 3] eight rows
// below, from column 8j + 2 (lane % 4).
#pragma once
#include "attention.h"

// Registers hold the sums of 256 columns of V. Wider heads are shared by two thread blocks.
constexpr int K_PANELS = (K_DIM + 63) / 64, K_STEPS = (K_DIM + 15) / 16;
constexpr int V_PARTS = (V_DIM + 255) / 256, V_PANELS = (V_DIM + 64 * V_PARTS - 1) / (64 * V_PARTS);
constexpr int Q_PANEL_BYTES = 64 * 128, PANEL_BYTES = KEYS * 128;
constexpr int Q_BYTES = K_PANELS * Q_PANEL_BYTES, K_BYTES = K_PANELS * PANEL_BYTES,
              V_BYTES = V_PANELS * PANEL_BYTES;

// In K and V, the steps to the next panel, and to the next eight rows.
constexpr int NEXT_PANEL = WHOLE_ROWS ? 1024 : PANEL_BYTES;
template <int PANELS>
constexpr int NEXT_ROWS = WHOLE_ROWS ? 1024 * PANELS : 1024;

// The type of the weights, and of V in its tile.
using Weight = WEIGHT_T;

using Scores = float[KEYS / 2];
using Weights = u32[KEYS / 4];
using Sums = float[32 * V_PANELS];

template <int PANEL = PANEL_BYTES>
INLINE u32 tile_offset(u32 row, u32 vector) {
  return vector / 8 * PANEL + row * 128 + (vector % 8 ^ row % 8) * 16;
}

// Which of a warp's 16 rows a lane holds.
INLINE int own_row(int half) { return 8 * half + threadIdx.x % 32 / 4; }

// The shuffle tells the compiler that all lanes get the same, so it can use uniform registers.
INLINE int own_warp() { return __shfl_sync(WARP, threadIdx.x / 32, 0); }

// A warp's 16 rows of Q, from column 16 * `step`, as a left-hand operand.
INLINE void load_left_operand(u32* a, u32 q, int step) {
  const int lane = threadIdx.x % 32;
  load_matrices<false>(a, q + tile_offset<Q_PANEL_BYTES>(threadIdx.x % 128 / 32 * 16 + lane % 16,
                                                         2 * step + lane / 16));
}

// The 16 rows from 16 * `rows`, and 16 columns from 16 * `step`, as two right-hand operands.
INLINE void load_operands(u32* b, u32 tile, int rows, int step) {
  const int lane = threadIdx.x % 32;
  load_matrices<false>(
      b, tile + tile_offset(16 * rows + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
}

// The same, of a tile whose rows are the axis that is summed over.
INLINE void load_transposed(u32* b, u32 tile, int rows, int step) {
  const int lane = threadIdx.x % 32;
  load_matrices<true>(b, tile + tile_offset(16 * rows + lane % 16, 2 * step + lane / 16));
}

// Starts copying 16 bytes, or zeros in their place, in pieces that their alignment allows.
INLINE void copy_vector(u32 to, const void* from, bool real) {
#pragma unroll
  for (int byte = 0; byte < 16; byte += COPY_BYTES) {
    copy_async<COPY_BYTES>(to + byte, static_cast<const u8*>(from) + byte, real ? COPY_BYTES : 0);
  }
}

// Starts copying the 64 rows from `first_row`, by THREADS threads. Rows beyond the request are
// zeros.
template <int THREADS>
INLINE void fetch_queries(const Params& p, const Work& work, int first_row, u32 tile) {
#pragma unroll(THREADS / 32)
  for (int i = 0; i < 64; i += THREADS / 8) {
    const int row = threadIdx.x % THREADS / 8 + i;
    const T* from = p.q + work.offset(p.q_strides, first_row + row);
#pragma unroll
    for (int panel = 0; panel < K_PANELS; ++panel) {
      const int vector = 8 * panel + threadIdx.x % 8;
      const bool real = first_row + row < work.rows() && vector < K_DIM / 8;
      copy_vector(tile + tile_offset<Q_PANEL_BYTES>(row, vector), from + 8 * vector, real);
    }
  }
}

// Each product is started, and is there once `finish` returns.
#if ARCH == 90
#include "hopper.h"

// The address, the two steps, and the swizzle mode.
INLINE u64 descriptor(u32 tile, u32 offset, u64 next_rows) {
  return u64(tile / 16 + offset / 16 + (NEXT_PANEL / 16 << 16)) | next_rows / 16 << 32 | 1ull << 62;
}

INLINE u64 left_operand(u32 q, int step) {
  return descriptor(q, step / 4 * Q_PANEL_BYTES + step % 4 * 32, 1024);
}
INLINE const u32* left_operand(const u32* q, int step) { return q + 4 * step; }

// `q` is a tile's address, or the registers that `load_left_operand` filled.
template <class Queries>
INLINE void start_scores(Scores& scores, Queries q, u32 k) {
  wgmma_begin();
  Wgmma<T, KEYS>::issue<false, false>(scores, left_operand(q, 0),
                                      descriptor(k, 0, NEXT_ROWS<K_PANELS>));
#pragma unroll
  for (int step = 1; step < K_STEPS; ++step) {
    Wgmma<T, KEYS>::issue<true, false>(
        scores, left_operand(q, step),
        descriptor(k, step / 4 * NEXT_PANEL + step % 4 * 32, NEXT_ROWS<K_PANELS>));
  }
  wgmma_commit();
}

INLINE void start_sums(Sums& sums, Weights& weights, u32 v) {
  pin(sums);
  pin(weights);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
#pragma unroll
    for (int panel = 0; panel < V_PANELS; panel += 2) {
      const u32 offset = panel * NEXT_PANEL + step * (PACKED ? 32 : 2 * NEXT_ROWS<V_PANELS>);
      const u64 values = descriptor(v, offset, NEXT_ROWS<V_PANELS>);
      if (panel + 1 < V_PANELS) {
        Wgmma<Weight, 128>::issue<true, !PACKED>(sums + 32 * panel, weights + 4 * step, values);
      } else {
        Wgmma<Weight, 64>::issue<true, !PACKED>(sums + 32 * panel, weights + 4 * step, values);
      }
    }
  }
  wgmma_commit();
}

// LATER products, started after this one, may go on.
template <int LATER = 0, int N>
INLINE void finish(float (&product)[N]) {
  wgmma_wait<LATER>();
  pin(product);
}

#else

INLINE void start_scores(Scores& scores, u32 q, u32 k) {
#pragma unroll
  for (int i = 0; i < KEYS / 2; ++i) scores[i] = 0;
#pragma unroll
  for (int step = 0; step < K_STEPS; ++step) {
    u32 a[4], b[4];
    load_left_operand(a, q, step);
#pragma unroll
    for (int keys = 0; keys < KEYS / 16; ++keys) {
      load_operands(b, k, keys, step);
      mma(T{}, scores + 8 * keys, a, b);
      mma(T{}, scores + 8 * keys + 4, a, b + 2);
    }
  }
}

INLINE void start_sums(Sums& sums, Weights& weights, u32 v) {
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
#pragma unroll
    for (int dims = 0; dims < min(4 * V_PANELS, (V_DIM + 15) / 16); ++dims) {
      u32 b[4];
      if (PACKED) {
        load_operands(b, v, dims, step);
      } else {
        load_transposed(b, v, step, dims);
      }
      mma(Weight{}, sums + 8 * dims, weights + 4 * step, b);
      mma(Weight{}, sums + 8 * dims + 4, weights + 4 * step, b + 2);
    }
  }
}

template <int N>
INLINE void finish(float (&)[N]) {}

#endif
