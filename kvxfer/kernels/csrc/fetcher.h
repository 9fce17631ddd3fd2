// Copies 64 keys or values at a time from any cache into a tile, by all 128 threads of a block.
// Whatever the block's rows do not see becomes zeros, as does a block of the cache that is out of
// range: it may hold NaN, which a weight of zero would not cancel.
//
// Except in a packed cache, each warp copies 16 neighbouring keys, so with KEYS of 16 it fills a
// tile of its own.
#pragma once
#include "partial.h"
#include "tiles.h"

// With WIDEN, a vector of fp8 fills two of the tile's. It lands in one of them, and is widened
// there.
template <bool WIDEN>
class Fetcher {
  static constexpr int PER_VECTOR = 16 / sizeof(Cached), WIDENING = WIDEN ? PER_VECTOR / 8 : 1;
  // A thread copies parts of OWN neighbouring keys, and each RUN of them lies in one block.
  // Lanes lie along whichever axis is contiguous.
  static constexpr int OWN = PACKED ? 1 : 4;
  static constexpr int RUN = BLOCK_SIZE % OWN == 0 ? OWN : 1, RUNS = OWN / RUN;
  static constexpr int SPREAD = PACKED ? 2 : 8;  // threads that share a key

  const Params& p;
  const Work& work;
  const int begin, end, v_column;
  const u32 row = PACKED ? threadIdx.x % 64 : threadIdx.x / 8 % 16 * OWN;
  const u32 column = PACKED ? threadIdx.x / 64 % 2 : threadIdx.x % 8;
  int key;
  BLOCK_TABLES_T pages[RUNS];

  INLINE bool seen(int first, int count = 1) const {
    return first < end && (!WINDOW || first + count > begin);
  }
  INLINE bool known(int run) const { return within(pages[run], p.blocks); }

  INLINE void look_up() {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      // A packed vector of V holds several keys, and is needed if one of them is.
      const int first = PACKED ? key & -PER_VECTOR : key + run * RUN;
      pages[run] = seen(first, PACKED ? PER_VECTOR : RUN)
                       ? work.table(p)[u32(first) / BLOCK_SIZE * p.entry_stride]
                       : 0;
    }
  }

  template <class Strides>
  INLINE i64 offset(const Strides& strides, int run, u32 key) const {
    return work.in_pool(strides, pages[run], key % BLOCK_SIZE);
  }

  // Where a vector of the cache lands. Of fp8, every second four take the upper place, so that
  // eight lanes meet no bank twice.
  static INLINE u32 landing(u32 row, u32 vector) {
    return tile_offset(row, WIDENING * vector + (WIDENING == 2 && !PACKED ? vector / 4 % 2 : 0));
  }

  INLINE u32 packed_dim() const { return PER_VECTOR * column + row % PER_VECTOR; }

  // These two call `f` for each vector that this thread copies, with its place in the tile.
  template <int PANELS, class F>
  INLINE void each_of_a_row(int i, F f) const {
    constexpr int VECTORS = 64 * PANELS / PER_VECTOR, PER_PANEL = 8 / WIDENING;
#pragma unroll
    for (int ahead = 0; ahead < VECTORS; ahead += SPREAD) {
      if (VECTORS % SPREAD != 0 && column + ahead >= VECTORS) break;
      f(landing(row % KEYS + i, column + ahead % PER_PANEL) + ahead / PER_PANEL * PANEL_BYTES,
        ahead);
    }
  }

  template <class F>
  INLINE void each_of_packed_values(F f) const {
#pragma unroll
    for (int ahead = 0; ahead < 64 * V_PANELS; ahead += PER_VECTOR * SPREAD) {
      f(landing(packed_dim(), row / PER_VECTOR) + ahead * 128, ahead);
    }
  }

  template <int PANELS, class Strides>
  INLINE void copy_rows(u32 tile, const Cached* pool, const Strides& strides, i64 vector_stride,
                        int width) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int first = key + run * RUN;
      const Cached* from = pool + offset(strides, run, first) + column * vector_stride;
#pragma unroll
      for (int i = 0; i < RUN; ++i, from += strides.token) {
        const bool present = known(run) && seen(first + i);
        each_of_a_row<PANELS>(run * RUN + i, [&](u32 to, int ahead) {
          const bool real =
              present && (width >= 64 * PANELS || column + ahead < width / PER_VECTOR);
          copy_vector(tile + to, from + ahead * vector_stride, real);
        });
      }
    }
  }

  INLINE void copy_packed_values(u32 tile) const {
    const int first = key & -PER_VECTOR;
    const int present = known(0) && seen(first, PER_VECTOR) ? min(end - first, PER_VECTOR) : 0;
    const int dim = v_column + packed_dim();
    const Cached* from = p.v + offset(p.v_strides, 0, first) + dim * p.v_strides.dim;
    each_of_packed_values([&](u32 to, int ahead) {
      const bool real = V_DIM == 64 * V_PANELS * V_PARTS || dim + ahead < V_DIM;
      copy_async(tile + to, from + ahead * p.v_strides.dim, real ? sizeof(Cached) * present : 0);
    });
  }

  // Of the threads that share OWN keys, each copies one key's scale of K or of V.
  INLINE void copy_scale(u32 to) const {
    const u32 i = column % OWN;
    const bool of_values = column >= OWN;
    if ((of_values ? V_SCALES : K_SCALES) != BY_TOKEN) return;
    BLOCK_TABLES_T page = pages[0];
#pragma unroll
    for (int run = 1; run < RUNS; ++run) page = i == run ? pages[run] : page;
    const u32 token = (key + i) % BLOCK_SIZE;
    const float* from = of_values ? p.v_scales + work.in_pool(p.v_scale_strides, page, token)
                                  : p.k_scales + work.in_pool(p.k_scale_strides, page, token);
    const bool real = within(page, p.blocks) && seen(key + i);
    copy_async<4>(to + 4 * (64 * of_values + row + i), from, real ? 4 : 0);
  }

  template <class Wide>
  static INLINE void widen(u32 at, bool upper) {
    if constexpr (WIDENING == 2) {
      const uint4 x = load_shared(at);
      save_shared(at, widen_eight<Wide, Cached>(upper ? x.z : x.x, upper ? x.w : x.y));
      save_shared(at ^ 16, widen_eight<Wide, Cached>(upper ? x.x : x.z, upper ? x.y : x.w));
    }
  }

  template <class Wide, int PANELS>
  INLINE void widen_rows(u32 tile) const {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      each_of_a_row<PANELS>(i,
                            [&](u32 at, int) { widen<Wide>(tile + at, !PACKED && column >= 4); });
    }
  }

 public:
  // Scales by token come with their keys, those of K and then those of V. Steps take turns at four
  // such places.
  static constexpr int SCALE_BYTES = 2 * 64 * 4;
  static INLINE u32 scales_offset(u32 first_key) { return first_key / 64 % 4 * SCALE_BYTES; }

  bool met_a_bad_block = false;

  INLINE Fetcher(const Params& p, const Work& work, const Share& share, int v_column)
      : p(p),
        work(work),
        begin(share.begin),
        end(share.end),
        v_column(v_column),
        key(share.first + row) {
    look_up();
  }

  // Call with false and true in turn. Each call is one group of copies, even after the last key.
  INLINE void fetch(bool values, u32 tile, u32 scales) {
    if (key - int(row) < end) {
      if (!values) {
        copy_rows<K_PANELS>(tile, p.k, p.k_strides, PACKED ? p.k_strides.vector : PER_VECTOR,
                            K_DIM);
        copy_scale(scales + scales_offset(key - row));
      } else {
        if (PACKED) {
          copy_packed_values(tile);
        } else {
          copy_rows<V_PANELS>(tile, p.v + v_column, p.v_strides, PER_VECTOR, V_DIM - v_column);
        }
#pragma unroll
        for (int run = 0; run < RUNS; ++run) met_a_bad_block |= !known(run);
        key += 64;
        look_up();
      }
    }
    close_copy_group();
  }

  // Call these when this thread's copies into a tile have landed, before others read them.
  INLINE void settle_keys(u32 tile) const { widen_rows<T, K_PANELS>(tile); }

  INLINE void settle_values(u32 tile, int first_key) const {
    if (!PACKED) return widen_rows<Weight, V_PANELS>(tile);
    // A copy can leave out the last keys of a vector, but not the first.
    const int early = WINDOW ? max(begin - first_key - (int(row) & -PER_VECTOR), 0) : 0;
    const int unseen = early * int(sizeof(Cached));
    each_of_packed_values([&](u32 at, int) {
      if (unseen > 0) {
        const uint4 x = load_shared(tile + at);
        const auto kept = [&](u32 word, int byte) {
          return word & __funnelshift_lc(0, ~0u, 8 * max(unseen - byte, 0));
        };
        save_shared(tile + at, {kept(x.x, 0), kept(x.y, 4), kept(x.z, 8), kept(x.w, 12)});
      }
      widen<Weight>(tile + at, false);
    });
  }
};
