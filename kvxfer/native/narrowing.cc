#include "narrowing.h"

#include <cstring>

namespace kvxfer {
namespace {

template <Number kFrom, Number kTo>
__attribute__((always_inline)) inline void loop(const char* __restrict from,
                                                unsigned char* __restrict to, u64 count,
                                                float scale) {
  for (u64 i = 0; i < count; ++i) {
    unsigned short bits;
    std::memcpy(&bits, from + 2 * i, sizeof bits);
    to[i] = to_fp8(kTo, widen(kFrom, bits) / scale);
  }
}

__attribute__((always_inline)) inline void narrow(const Shape& shape, float scale, u64 src, u64 dst,
                                                  u64 count) {
  const auto* const from = reinterpret_cast<const char*>(src);
  auto* const to = reinterpret_cast<unsigned char*>(dst);
  if (shape.from == kBfloat16) {
    shape.to == kE4M3 ? loop<kBfloat16, kE4M3>(from, to, count, scale)
                      : loop<kBfloat16, kE5M2>(from, to, count, scale);
  } else {
    shape.to == kE4M3 ? loop<kFloat16, kE4M3>(from, to, count, scale)
                      : loop<kFloat16, kE5M2>(from, to, count, scale);
  }
}

#if defined(__x86_64__)
const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));

__attribute__((target("avx2"))) void narrow_by_vectors(const Shape& shape, float scale, u64 src,
                                                       u64 dst, u64 count) {
  narrow(shape, scale, src, dst, count);
}
#endif

}  // namespace

void narrow_on_host(const Shape& shape, float scale, u64 src, u64 dst, u64 count) {
#if defined(__x86_64__)
  if (kHasAvx2) return narrow_by_vectors(shape, scale, src, dst, count);
#endif
  narrow(shape, scale, src, dst, count);
}

}  // namespace kvxfer
