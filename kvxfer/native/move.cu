// Copies and checksums the boxes of a Launch. Each warp takes one slice of one box.
#include "strided_copy.h"

using namespace kvxfer;

namespace {

struct Slice {
  Box box;
  u64 src, dst;  // the planes' base addresses
  u32 part, begin, end;
};

__device__ __forceinline__ bool find_slice(const Launch& launch, Slice& slice) {
  const u32 unit = blockIdx.x * kWarpsPerBlock + threadIdx.x / 32;
  const u32 per_segment = launch.slices_before[launch.parts];
  const u32 index = unit / per_segment, within = unit % per_segment;
  if (index >= launch.segments) return false;
  u32 part = 0;
  while (within >= launch.slices_before[part + 1]) ++part;

  const Segment segment = reinterpret_cast<const Segment*>(launch.words)[index];
  const u32 plane = Launch::segment_words(launch.segments) + 2 * (blockIdx.y * launch.parts + part);
  slice.box = make_box(launch.shapes[part], segment, launch.mode);
  slice.src = launch.words[plane];
  slice.dst = launch.words[plane + 1];
  slice.part = part;
  slice.begin = (within - launch.slices_before[part]) * kSliceBytes;
  slice.end = min(slice.begin + kSliceBytes, u32(segment.rows * launch.shapes[part].row_bytes()));
  return slice.begin < slice.end;
}

// Where the box's byte number `at` lies on each side.
__device__ __forceinline__ void locate(const Box& box, u32 at, i64& src, i64& dst) {
  u32 index = at / u32(box.bytes);
  const u32 byte = at - index * u32(box.bytes);
  src = box.src + byte, dst = box.dst + byte;
  if (box.inner.count > 1) {
    const u32 inner = index % box.inner.count;
    index /= box.inner.count;
    src += inner * box.inner.src, dst += inner * box.inner.dst;
  }
  const u32 outer = index / box.middle.count, middle = index - outer * box.middle.count;
  src += middle * box.middle.src + outer * box.outer.src;
  dst += middle * box.middle.dst + outer * box.outer.dst;
}

// Loads bypass L1: the source may have been rewritten by another process, or by a NIC.
template <typename T, bool kContiguous, int kInFlight>
__device__ __forceinline__ void copy(const Slice& slice) {
  constexpr u32 kStep = 32 * sizeof(T);
  for (u32 at = slice.begin + threadIdx.x % 32 * sizeof(T); at < slice.end;
       at += kInFlight * kStep) {
    T values[kInFlight];
    i64 targets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 byte = at + i * kStep;
      if (byte >= slice.end) break;
      i64 src = slice.box.src + byte;
      targets[i] = slice.box.dst + byte;
      if (!kContiguous) locate(slice.box, byte, src, targets[i]);
      values[i] = __ldcg(reinterpret_cast<const T*>(slice.src + src));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (at + i * kStep >= slice.end) break;
      *reinterpret_cast<T*>(slice.dst + targets[i]) = values[i];
    }
  }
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
  Slice slice;
  if (!find_slice(launch, slice)) return;
  const Box& box = slice.box;
  const u64 bits = (slice.src + box.src) | (slice.dst + box.dst) | box.bytes | box.inner.src |
                   box.inner.dst | box.middle.src | box.middle.dst | box.outer.src | box.outer.dst;
  if (bits % 16 == 0) {
    box.fragments() == 1 ? copy<uint4, true, 8>(slice) : copy<uint4, false, 4>(slice);
  } else if (bits % 4 == 0) {
    copy<u32, false, 4>(slice);
  } else if (bits % 2 == 0) {
    copy<unsigned short, false, 4>(slice);
  } else {
    copy<unsigned char, false, 4>(slice);
  }
}

// The dense side of the box gives each word its place in the layer; nothing is written there.
extern "C" __global__ void __launch_bounds__(32 * kWarpsPerBlock)
    checksum(const __grid_constant__ Launch launch) {
  Slice slice;
  if (!find_slice(launch, slice)) return;
  const u32 bytes = launch.shapes[slice.part].word_bytes();
  const u32 shift = __ffs(bytes) - 1;
  const bool source = launch.mode == kPack;
  u64 sum = 0;
#pragma unroll 4
  for (u32 at = slice.begin + threadIdx.x % 32 * bytes; at < slice.end; at += 32 * bytes) {
    i64 src, dst;
    locate(slice.box, at, src, dst);
    const u64 word = load_word(source ? slice.src + src : slice.dst + dst, bytes);
    sum += word_term(word, word_key(slice.part, u64(source ? dst : src) >> shift));
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(launch.sums + blockIdx.y, sum);
}
