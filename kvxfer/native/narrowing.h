// 16-bit numbers into fp8, as engines store them: divided by a scale in float32, rounded to the
// nearest even, and saturated. Shared by the host code and the CUDA kernels.
#pragma once

#include "strided_copy.h"

namespace kvxfer {

#ifdef __CUDACC__
KVXFER_INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
KVXFER_INLINE u32 as_bits(float value) { return __float_as_uint(value); }
#else
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

// Writes `count` numbers of `shape.to`, one for each of `shape.from` that it reads.
void narrow_on_host(const Shape& shape, float scale, u64 src, u64 dst, u64 count);
#endif

// With a branch, compilers would not vectorize the loops that call these.
KVXFER_INLINE u32 pick(bool first, u32 a, u32 b) { return b ^ ((a ^ b) & (0u - first)); }

KVXFER_INLINE float widen(Number from, u32 bits) {
  if (from == kBfloat16) return as_float(bits << 16);
  const int size = bits & 0x7FFF;
  const u32 normal = (size << 13) + pick(size >= 0x7C00, 224 << 23, 112 << 23);
  return as_float((bits & 0x8000) << 16 | pick(size < 0x400, as_bits(size * 0x1p-24f), normal));
}

KVXFER_INLINE u32 to_fp8(Number to, float value) {
  const int lost = to == kE4M3 ? 20 : 21, bias = to == kE4M3 ? 7 : 15;  // lost bits of the fraction
  const int largest = to == kE4M3 ? 0x7E : 0x7B, size = as_bits(value) & 0x7FFFFFFF;
  // Added to this, a small number is rounded to whole steps of fp8's subnormals.
  const u32 coarse = (128 - bias + lost) << 23;
  const u32 subnormal = as_bits(as_float(size) + as_float(coarse)) - coarse;
  const int half = (1 << (lost - 1)) - 1 + (size >> lost & 1);
  const int normal = (size - ((127 - bias) << 23) + half) >> lost;
  const u32 code = pick(size < (128 - bias) << 23, subnormal, normal < largest ? normal : largest);
  return pick(size > 0x7F800000, 0x7F, code | (as_bits(value) >> 24 & 0x80));
}

}  // namespace kvxfer
