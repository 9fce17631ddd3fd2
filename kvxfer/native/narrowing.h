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

template <Number kFrom>
KVXFER_INLINE float widen(u32 bits) {
  if (kFrom == kBfloat16) return as_float(bits << 16);
  const int size = bits & 0x7FFF;
  const u32 normal = (size << 13) + pick(size >= 0x7C00, 224 << 23, 112 << 23);
  return as_float((bits & 0x8000) << 16 | pick(size < 0x400, as_bits(size * 0x1p-24f), normal));
}

template <Number kTo>
KVXFER_INLINE u32 to_fp8(float value) {
  constexpr int kKept = kTo == kE4M3 ? 3 : 2, kBias = kTo == kE4M3 ? 7 : 15, kLost = 23 - kKept;
  constexpr int kLargest = kTo == kE4M3 ? 0x7E : 0x7B;
  // Added to this, a small number is rounded to whole steps of fp8's subnormals.
  constexpr u32 kStep = (128 - kBias + kLost) << 23;
  const int size = as_bits(value) & 0x7FFFFFFF;
  const u32 subnormal = as_bits(as_float(size) + as_float(kStep)) - kStep;
  const int normal =
      (size - ((127 - kBias) << 23) + (1 << (kLost - 1)) - 1 + (size >> kLost & 1)) >> kLost;
  const u32 code =
      pick(size < (128 - kBias) << 23, subnormal, normal < kLargest ? normal : kLargest);
  return pick(size > 0x7F800000, 0x7F, code | (as_bits(value) >> 24 & 0x80));
}

template <Number kFrom, Number kTo>
struct Types {
  static constexpr Number from = kFrom, to = kTo;
  static KVXFER_INLINE u32 narrow(u32 bits, float scale) {
    return to_fp8<kTo>(widen<kFrom>(bits) / scale);
  }
};

// Calls run(Types<from, to>()) for a shape that narrows.
template <typename Run>
KVXFER_INLINE void with_types(const Shape& shape, Run&& run) {
  if (shape.from == kBfloat16) {
    shape.to == kE4M3 ? run(Types<kBfloat16, kE4M3>()) : run(Types<kBfloat16, kE5M2>());
  } else {
    shape.to == kE4M3 ? run(Types<kFloat16, kE4M3>()) : run(Types<kFloat16, kE5M2>());
  }
}

}  // namespace kvxfer
