// Copies, narrows and checksums the strided copies of a Launch. Each warp takes one tile of one
// copy.
#include "narrowing.h"

using namespace kvxfer;

namespace {

struct Tile {
  StridedCopy strided;
  u64 src, dst;  // the planes' base addresses
  u32 part, begin, end;
  float scale;
};

__device__ __forceinline__ bool find_tile(const Launch& launch, Tile& tile) {
  const u32 unit = blockIdx.x * kWarpsPerBlock + threadIdx.x / 32;
  const u32 per_segment = launch.tiles_before[launch.parts];
  const u32 index = unit / per_segment, within = unit % per_segment;
  if (index >= launch.segments) return false;
  u32 part = 0;
  while (within >= launch.tiles_before[part + 1]) ++part;

  const Segment segment = reinterpret_cast<const Segment*>(launch.words)[index];
  const u32 plane = Launch::segment_words(launch.segments) +
                    launch.plane_words() * (blockIdx.y * launch.parts + part);
  tile.strided = make_copy(launch.shapes[part], segment, launch.mode);
  tile.src = launch.words[plane];
  tile.dst = launch.words[plane + 1];
  tile.scale = launch.narrows() ? as_float(launch.words[plane + 2]) : 1;
  tile.part = part;
  tile.begin = (within - launch.tiles_before[part]) * kTileBytes;
  tile.end = min(tile.begin + kTileBytes, u32(segment.rows * launch.shapes[part].row_bytes()));
  return tile.begin < tile.end;
}

// Where the copy's byte number `at` lies on each side.
__device__ __forceinline__ void locate(const StridedCopy& strided, u32 at, i64& src, i64& dst) {
  u32 index = at / u32(strided.bytes);
  const u32 byte = at - index * u32(strided.bytes);
  src = strided.src + byte * strided.wide, dst = strided.dst + byte;
  if (strided.inner.count > 1) {
    const u32 inner = index % strided.inner.count;
    index /= strided.inner.count;
    src += inner * strided.inner.src, dst += inner * strided.inner.dst;
  }
  const u32 outer = index / strided.middle.count, middle = index - outer * strided.middle.count;
  src += middle * strided.middle.src + outer * strided.outer.src;
  dst += middle * strided.middle.dst + outer * strided.outer.dst;
}

// Loads bypass L1: the source may have been rewritten by another process, or by a NIC.
template <typename T, bool kContiguous, int kInFlight>
__device__ __forceinline__ void copy(const Tile& tile) {
  constexpr u32 kStep = 32 * sizeof(T);
  for (u32 at = tile.begin + threadIdx.x % 32 * sizeof(T); at < tile.end; at += kInFlight * kStep) {
    T values[kInFlight];
    i64 targets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 byte = at + i * kStep;
      if (byte >= tile.end) break;
      i64 src = tile.strided.src + byte;
      targets[i] = tile.strided.dst + byte;
      if (!kContiguous) locate(tile.strided, byte, src, targets[i]);
      values[i] = __ldcg(reinterpret_cast<const T*>(tile.src + src));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (at + i * kStep >= tile.end) break;
      *reinterpret_cast<T*>(tile.dst + targets[i]) = values[i];
    }
  }
}

// Two numbers at once.
__device__ __forceinline__ u32 narrow_pair(const Shape& shape, u32 bits, float scale) {
  const float low = widen(shape.from, bits & 0xFFFF) / scale;
  const float high = widen(shape.from, bits >> 16) / scale;
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  if (shape.to == kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return to_fp8(shape.to, low) | to_fp8(shape.to, high) << 8;
#endif
}

__device__ __forceinline__ void narrow_by_eights(const Shape& shape, const Tile& tile) {
  constexpr u32 kStep = 32 * 8, kInFlight = 4;
  for (u32 at = tile.begin + threadIdx.x % 32 * 8; at < tile.end; at += kInFlight * kStep) {
    uint4 values[kInFlight];
    i64 targets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (at + i * kStep >= tile.end) break;
      i64 src;
      locate(tile.strided, at + i * kStep, src, targets[i]);
      values[i] = __ldcg(reinterpret_cast<const uint4*>(tile.src + src));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (at + i * kStep >= tile.end) break;
      const uint4 v = values[i];
      const float scale = tile.scale;
      *reinterpret_cast<uint2*>(tile.dst + targets[i]) = {
          narrow_pair(shape, v.x, scale) | narrow_pair(shape, v.y, scale) << 16,
          narrow_pair(shape, v.z, scale) | narrow_pair(shape, v.w, scale) << 16};
    }
  }
}

// What `count` numbers become, as one word.
__device__ __forceinline__ u64 narrow_word(const Shape& shape, u64 address, u32 count,
                                           float scale) {
  u64 word = 0;
  for (u32 i = 0; i < count; ++i) {
    const u32 bits = __ldcg(reinterpret_cast<const unsigned short*>(address) + i);
    word |= u64(to_fp8(shape.to, widen(shape.from, bits) / scale)) << (8 * i);
  }
  return word;
}

__device__ __forceinline__ u64 load_word(u64 address, u32 bytes) {
  if (bytes == 8 && address % 8 == 0) return __ldcg(reinterpret_cast<const u64*>(address));
  if (bytes == 4 && address % 4 == 0) return __ldcg(reinterpret_cast<const u32*>(address));
  u64 word = 0;
  for (u32 i = 0; i < bytes; ++i) {
    word |= u64(__ldcg(reinterpret_cast<const unsigned char*>(address + i))) << (8 * i);
  }
  return word;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(32 * kWarpsPerBlock)
    move(const __grid_constant__ Launch launch) {
  Tile tile;
  if (!find_tile(launch, tile)) return;
  const StridedCopy& strided = tile.strided;
  const u64 bits = (tile.src + strided.src) | (tile.dst + strided.dst) | strided.bytes |
                   strided.inner.src | strided.inner.dst | strided.middle.src | strided.middle.dst |
                   strided.outer.src | strided.outer.dst;
  if (bits % 16 == 0) {
    strided.fragments() == 1 ? copy<uint4, true, 8>(tile) : copy<uint4, false, 4>(tile);
  } else if (bits % 4 == 0) {
    copy<u32, false, 4>(tile);
  } else if (bits % 2 == 0) {
    copy<unsigned short, false, 4>(tile);
  } else {
    copy<unsigned char, false, 4>(tile);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarpsPerBlock)
    narrow(const __grid_constant__ Launch launch) {
  Tile tile;
  if (!find_tile(launch, tile)) return;
  const StridedCopy& s = tile.strided;
  const u64 src_bits = (tile.src + s.src) | s.inner.src | s.middle.src | s.outer.src;
  const u64 dst_bits = (tile.dst + s.dst) | s.inner.dst | s.middle.dst | s.outer.dst | s.bytes;
  const Shape& shape = launch.shapes[0];
  if (src_bits % 16 == 0 && dst_bits % 8 == 0) return narrow_by_eights(shape, tile);
  for (u32 at = tile.begin + threadIdx.x % 32; at < tile.end; at += 32) {
    i64 src, dst;
    locate(s, at, src, dst);
    *reinterpret_cast<unsigned char*>(tile.dst + dst) =
        narrow_word(shape, tile.src + src, 1, tile.scale);
  }
}

// The dense side of the copy gives each word its place in the layer; nothing is written there.
extern "C" __global__ void __launch_bounds__(32 * kWarpsPerBlock)
    checksum(const __grid_constant__ Launch launch) {
  Tile tile;
  if (!find_tile(launch, tile)) return;
  const u32 bytes = launch.shapes[tile.part].word_bytes();
  const u32 shift = __ffs(bytes) - 1;
  const bool source = launch.mode == kPack;
  u64 sum = 0;
#pragma unroll 4
  for (u32 at = tile.begin + threadIdx.x % 32 * bytes; at < tile.end; at += 32 * bytes) {
    i64 src, dst;
    locate(tile.strided, at, src, dst);
    const u64 address = source ? tile.src + src : tile.dst + dst;
    const u64 word = launch.narrows() ? narrow_word(launch.shapes[0], address, bytes, tile.scale)
                                      : load_word(address, bytes);
    sum += word_term(word, word_key(tile.part, u64(source ? dst : src) >> shift));
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(launch.sums + blockIdx.y, sum);
}
