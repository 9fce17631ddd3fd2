#include "narrowing.h"

#include <cstring>

namespace kvxfer {
namespace {

template <typename Types>
__attribute__((always_inline)) inline void loop(const char* __restrict from,
                                                unsigned char* __restrict to, u64 count,
                                                float scale) {
  for (u64 i = 0; i < count; ++i) {
    unsigned short bits;
    std::memcpy(&bits, from + 2 * i, sizeof bits);
    to[i] = Types::narrow(bits, scale);
  }
}

#if defined(__x86_64__)
const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));

template <typename Types>
__attribute__((target("avx2"))) void wide_loop(const char* from, unsigned char* to, u64 count,
                                               float scale) {
  loop<Types>(from, to, count, scale);
}
#endif

}  // namespace

void narrow_on_host(const Shape& shape, float scale, u64 src, u64 dst, u64 count) {
  const auto* const from = reinterpret_cast<const char*>(src);
  auto* const to = reinterpret_cast<unsigned char*>(dst);
  with_types(shape, [&](auto types) {
#if defined(__x86_64__)
    if (kHasAvx2) return wide_loop<decltype(types)>(from, to, count, scale);
#endif
    loop<decltype(types)>(from, to, count, scale);
  });
}

}  // namespace kvxfer
