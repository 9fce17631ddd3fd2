// The geometry of one copy, shared by the host code and the CUDA kernels.
#pragma once

#ifdef __CUDACC__
#define KVXFER_INLINE __device__ __forceinline__
#else
#define KVXFER_INLINE inline
#endif

namespace kvxfer {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

struct Strides {
  i64 block, row, head, item;

  KVXFER_INLINE i64 at(u32 blocks, u32 rows) const { return blocks * block + rows * row; }
};

// Pool to pool; the source pool to a dense buffer; a dense buffer to the destination pool.
enum Mode : u32 { kDirect, kPack, kUnpack };

enum Number : u32 { kUnchanged, kBfloat16, kFloat16, kE4M3, kE5M2 };

// How one part of a layer lies on both sides. A row is one token, or a whole opaque block.
// Sizes are those at the destination, which a dense buffer has too.
struct Shape {
  Strides src, dst;
  u32 heads, items, item_bytes;
  u32 head_outer;  // the order in which rows and heads are walked, and packed
  // From one of a segment's rows to the next, in rows. Context parallelism may leave gaps.
  u32 src_step = 1, dst_step = 1;
  Number from = kUnchanged, to = kUnchanged;

  KVXFER_INLINE bool narrows(Mode mode) const { return from != kUnchanged && mode != kUnpack; }
  KVXFER_INLINE i64 row_bytes() const { return i64(heads) * items * item_bytes; }
  // Fragments split between items, so checksums use the widest word that an item holds whole.
  KVXFER_INLINE u32 word_bytes() const { return (item_bytes | 8) & (0u - (item_bytes | 8)); }
};

// Rows that lie in one block on each side. The columns of the planner's arrays.
struct Segment {
  u32 src_block, src_row, dst_block, dst_row, rows;
  u32 position;  // rows in the segments before this one
  u32 end;       // it may move once the layer is computed up to this token
};

struct Axis {
  u32 count;
  i64 src, dst;
};

// `bytes` contiguous bytes, repeated along three axes.
struct StridedCopy {
  i64 src, dst, bytes;
  Axis inner, middle, outer;
  u32 wide;  // the source's bytes for each of those

  KVXFER_INLINE i64 fragments() const { return i64(inner.count) * middle.count * outer.count; }
};

KVXFER_INLINE bool absorb(StridedCopy& strided, Axis& axis) {
  const bool follows = axis.src == strided.bytes * strided.wide && axis.dst == strided.bytes;
  if (axis.count != 1 && !follows) return false;
  strided.bytes *= axis.count;
  axis = {1, 0, 0};
  return true;
}

KVXFER_INLINE StridedCopy make_copy(const Shape& shape, const Segment& segment, Mode mode) {
  const Axis rows{segment.rows, shape.src.row * shape.src_step, shape.dst.row * shape.dst_step};
  const Axis heads{shape.heads, shape.src.head, shape.dst.head};
  StridedCopy strided{shape.src.at(segment.src_block, segment.src_row),
                      shape.dst.at(segment.dst_block, segment.dst_row),
                      shape.item_bytes,
                      {shape.items, shape.src.item, shape.dst.item},
                      shape.head_outer ? rows : heads,
                      shape.head_outer ? heads : rows,
                      shape.narrows(mode) ? 2u : 1u};
  const i64 dense = segment.position * shape.row_bytes();
  const i64 middle = strided.bytes * shape.items, outer = middle * strided.middle.count;
  if (mode == kPack) {
    strided.dst = dense, strided.inner.dst = strided.bytes, strided.middle.dst = middle,
    strided.outer.dst = outer;
  } else if (mode == kUnpack) {
    strided.src = dense, strided.inner.src = strided.bytes, strided.middle.src = middle,
    strided.outer.src = outer;
  }
  if (absorb(strided, strided.inner) && absorb(strided, strided.middle))
    absorb(strided, strided.outer);
  return strided;
}

// A layer's checksum is the sum of these terms, so any split of the work gives the same one.
constexpr u64 kKeyStep = 0x9E3779B97F4A7C15ull;
KVXFER_INLINE u64 word_key(u32 part, u64 index) {
  return ((u64(part + 1) << 44) + index) * kKeyStep;
}
KVXFER_INLINE u64 word_term(u64 word, u64 key) {
  const u64 keyed = word ^ key;
  return u64(u32(keyed)) * u32(keyed >> 32) + (word << 32 | word >> 32);
}

constexpr u32 kMaxParts = 4;
constexpr u32 kTileBytes = 4096;  // what one warp moves
constexpr u32 kWarpsPerBlock = 8;
constexpr u32 kLaunchWords = 456;

// One kernel launch: layers x segments. It travels as the kernel's argument, so that no
// descriptor has to be uploaded or kept alive.
struct Launch {
  Shape shapes[kMaxParts];
  u32 tiles_before[kMaxParts + 1];
  u32 parts, segments;
  Mode mode;
  u64* sums;  // for checksums, one for each layer
  // The segments. Then, by layer and part: the source, the destination, and a scale if it narrows.
  u64 words[kLaunchWords];

  KVXFER_INLINE bool narrows() const { return shapes[0].narrows(mode); }
  KVXFER_INLINE u32 plane_words() const { return 2 + narrows(); }
  static KVXFER_INLINE u32 segment_words(u32 n) { return (n * sizeof(Segment) + 7) / 8; }
};
static_assert(sizeof(Launch) <= 4096, "the limit on a kernel's arguments");

}  // namespace kvxfer
