// Attention's two matrix products, on tiles in shared memory.
//
// A tile has 64 rows, and is stored as panels of 64 columns. The eight 16-byte vectors of a panel's
// row are permuted by the row's number, which avoids bank conflicts and is the "128-byte swizzle"
// that Hopper's wgmma reads. Packed V is transposed: a panel is 64 elements of a head by 64 keys.
//
// Both kinds of instruction leave results in the same registers. A warp holds 16 rows; of each
// 8 columns j, a lane has [4j] and [4j + 1] in row lane / 4, and [4j + 2] and [4j + 3] eight rows
// below, from column 8j + 2 (lane % 4).
#pragma once
#include "attention.h"

constexpr int PANELS = (DIM + 63) / 64, PANEL_BYTES = 64 * 128, TILE_BYTES = PANELS * PANEL_BYTES;
constexpr int DIM_STEPS = (DIM + 15) / 16;

INLINE u32 tile_offset(u32 row, u32 vector) {
  return vector / 8 * PANEL_BYTES + row * 128 + (vector % 8 ^ row % 8) * 16;
}

// Both products call `meanwhile`, which runs beside them where the hardware allows.
#if WGMMA

// The address, 1024 bytes from eight rows to the next, and the swizzle mode.
INLINE u64 descriptor(u32 tile, u32 offset) {
  return u64(tile / 16 + offset / 16 + (64 << 16)) | 64ull << 32 | 1ull << 62;
}

template <class E, int N>
INLINE void pin(E (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(registers[i]);
}

template <class F>
INLINE void multiply_keys(float (&scores)[32], u32 q, u32 k, F meanwhile) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < DIM_STEPS; ++step) {
    const u32 offset = step / 4 * PANEL_BYTES + step % 4 * 32;
    wgmma(T{}, scores, descriptor(q, offset), descriptor(k, offset), step > 0);
  }
  wgmma_commit();
  meanwhile();
  wgmma_wait();
  pin(scores);
}

template <class F>
INLINE void multiply_values(float (&sums)[32 * PANELS], u32 (&weights)[16], u32 v, F meanwhile) {
  pin(sums);
  pin(weights);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const u32 offset = panel * PANEL_BYTES + step * (PACKED ? 32 : 16 * 128);
      wgmma<!PACKED>(T{}, sums + 32 * panel, weights + 4 * step, descriptor(v, offset));
    }
  }
  wgmma_commit();
  meanwhile();
  wgmma_wait();
  pin(sums);
}

#else

// The 16 rows from 16 * `rows`, and 16 columns from 16 * `step`, as two right-hand operands.
INLINE void load_operands(u32* b, u32 tile, int rows, int step) {
  const int lane = threadIdx.x % 32;
  load_matrices<false>(b, tile + tile_offset(16 * rows + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
}

template <class F>
INLINE void multiply_keys(float (&scores)[32], u32 q, u32 k, F meanwhile) {
  meanwhile();
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i] = 0;
#pragma unroll
  for (int step = 0; step < DIM_STEPS; ++step) {
    u32 a[4], b[4];
    load_matrices<false>(a, q + tile_offset(threadIdx.x / 32 * 16 + lane % 16, 2 * step + lane / 16));
#pragma unroll
    for (int keys = 0; keys < 4; ++keys) {
      load_operands(b, k, keys, step);
      mma(T{}, scores + 8 * keys, a, b);
      mma(T{}, scores + 8 * keys + 4, a, b + 2);
    }
  }
}

template <class F>
INLINE void multiply_values(float (&sums)[32 * PANELS], u32 (&weights)[16], u32 v, F meanwhile) {
  meanwhile();
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int dims = 0; dims < DIM_STEPS; ++dims) {
      u32 b[4];
      if (PACKED) {
        load_operands(b, v, dims, step);
      } else {
        load_matrices<true>(b, v + tile_offset(16 * step + lane % 16, 2 * dims + lane / 16));
      }
      mma(T{}, sums + 8 * dims, weights + 4 * step, b);
      mma(T{}, sums + 8 * dims + 4, weights + 4 * step, b + 2);
    }
  }
}

#endif
