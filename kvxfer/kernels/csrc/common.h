// What all kernels share: the out-of-range counter, element types and vectors of them.
#pragma once
#include "ptx.h"

extern "C" {
__device__ u64 out_of_range;
}

constexpr u32 WARP = 0xffffffff;
#define MINUS_INFINITY __uint_as_float(0xff800000)
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;

INLINE void count_out_of_range() { atomicAdd(&out_of_range, 1ull); }

// 0 <= index < limit
INLINE bool within(i64 index, i64 limit) { return u64(index) < u64(limit); }

INLINE float warp_max(float x) {
  for (int distance = 16; distance > 0; distance /= 2)
    x = fmaxf(x, __shfl_xor_sync(WARP, x, distance));
  return x;
}

INLINE float warp_sum(float x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(WARP, x, distance);
  return x;
}

struct RowStrides {
  i64 token, head, dim;
};
struct PoolStrides {
  i64 page, token, head, dim;
};

template <int PAGE>
INLINE i64 slot_offset(const PoolStrides& strides, u64 slot) {
  return slot / PAGE * strides.page + slot % PAGE * strides.token;
}

template <class E, int N>
struct alignas(sizeof(E) * N) Vector {
  E at[N];
};

template <int N, class E>
INLINE Vector<E, N> load(const E* address) {
  if constexpr (sizeof(E) * N == 16) {
    const uint4 bits = load_16_bytes(address);
    return reinterpret_cast<const Vector<E, N>&>(bits);
  } else {
    return *reinterpret_cast<const Vector<E, N>*>(address);
  }
}

template <int N, class E>
INLINE void save(E* address, const Vector<E, N>& x) {
  if constexpr (sizeof(E) * N == 16) {
    save_16_bytes(address, reinterpret_cast<const uint4&>(x));
  } else {
    *reinterpret_cast<Vector<E, N>*>(address) = x;
  }
}

template <int MANTISSA_BITS, int BIAS, int LARGEST>
struct Fp8 {
  u8 bits;
};
using E4M3 = Fp8<3, 7, 448>;
using E5M2 = Fp8<2, 15, 57344>;

INLINE float to_float(float x) { return x; }
INLINE float to_float(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }

INLINE void round_into(float& y, float x) { y = x; }
INLINE void round_into(Half& y, float x) { y.bits = pack(y, x, 0); }
INLINE void round_into(BFloat16& y, float x) { y.bits = pack(y, x, 0); }

// To nearest even, saturating. Ampere has no instruction for it.
template <int MANTISSA_BITS, int BIAS, int LARGEST>
INLINE void round_into(Fp8<MANTISSA_BITS, BIAS, LARGEST>& y, float x) {
  constexpr int DROPPED = 23 - MANTISSA_BITS;
  const float size = fminf(fabsf(x), LARGEST);
  const u32 bits = __float_as_uint(size);
  const u32 rounded = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const u32 code = size < 1.0f / (1 << (BIAS - 1))
                       ? __float2uint_rn(size * (1 << (BIAS - 1 + MANTISSA_BITS)))  // subnormal
                       : rounded - ((127 - BIAS) << MANTISSA_BITS);
  y.bits = x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}

template <class E, int N>
INLINE Vector<E, N> round_all(const float (&x)[N]) {
  Vector<E, N> y;
  if constexpr (sizeof(E) == 2 && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      reinterpret_cast<u32*>(&y)[i] = pack(E{}, x[2 * i], x[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) round_into(y.at[i], x[i]);
  }
  return y;
}
