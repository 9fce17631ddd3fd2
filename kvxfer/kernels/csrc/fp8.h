// Widens fp8. Every value, NaN included, is exact in both 16-bit types.
#pragma once
#include "common.h"

// Two of the four bytes, as a pair of float16.
INLINE u32 two_halves(E5M2, u32 bytes, bool upper) {
  return __byte_perm(bytes, 0, upper ? 0x3424 : 0x1404);
}

INLINE u32 two_halves(E4M3, u32 bytes, bool upper) {
  u32 pair;
#if ARCH >= 89
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(upper ? bytes >> 16 : bytes)));
#else
  // Moved into place, the bits are the value over 256. Only NaN's carry on into the exponent's top.
  const u32 spread = two_halves(E5M2{}, bytes, upper), size = spread >> 1 & 0x3f803f80;
  const u32 small = spread & 0x80008000 | size | (size + 0x00800080) & 0x40004000;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5c005c00));
#endif
  return pair;
}

INLINE u32 from_halves(Half, u32 pair) { return pair; }

INLINE u32 from_halves(BFloat16, u32 pair) {
  return pack(BFloat16{}, to_float(Half{u16(pair)}), to_float(Half{u16(pair >> 16)}));
}

template <class Wide, class Narrow>
INLINE uint4 widen_eight(u32 first, u32 second) {
  const auto pair = [](u32 bytes, bool upper) {
    return from_halves(Wide{}, two_halves(Narrow{}, bytes, upper));
  };
  return {pair(first, false), pair(first, true), pair(second, false), pair(second, true)};
}

template <int MANTISSA_BITS, int BIAS, int LARGEST>
INLINE float to_float(Fp8<MANTISSA_BITS, BIAS, LARGEST> x) {
  return to_float(Half{u16(two_halves(x, x.bits, false))});
}
