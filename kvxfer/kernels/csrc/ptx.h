// The instructions that C++ cannot name. With these, the kernels need no CUDA headers.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

#define INLINE __device__ __forceinline__

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

// From Hopper on, a kernel may start while the previous one of its stream still runs, which hides
// the launch. Until this returns it must write nothing, and what it reads is only a guess.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Safe at any time: all writes pass through L2, so it holds nothing stale.
INLINE void prefetch(const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A load that stays where it is written, and so overlaps the index lookups that follow it.
INLINE uint4 load_16_bytes(const void* address) {
  uint4 x;
  asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(address)
               : "memory");
  return x;
}

INLINE void save_16_bytes(void* address, uint4 x) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w)
               : "memory");
}

INLINE float to_float(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// Round two floats into one register.
INLINE u32 pack(Half, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 pack(BFloat16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE uint4 load_shared(u32 address) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address)
               : "memory");
  return x;
}

INLINE void save_shared(u32 address, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w)
               : "memory");
}

// Start copying `bytes` to shared memory, and fill the rest of SIZE, which is 16 or 4, with zeros.
template <int SIZE = 16>
INLINE void copy_async(u32 shared, const void* global, int bytes) {
  if constexpr (SIZE == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared), "l"(global),
                 "r"(bytes));
  }
}

INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int GROUPS_LEFT>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
}

// Four 8x8 matrices. Each lane gives the address of one row.
template <bool TRANSPOSE>
INLINE void load_matrices(u32* x, u32 shared) {
#define LOAD(MODE)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                           \
               : "r"(shared)                                                              \
               : "memory")
  if constexpr (TRANSPOSE)
    LOAD(".trans");
  else
    LOAD("");
#undef LOAD
}

// d[16x8] += a[16x16] b[16x8], by one warp.
#define DEFINE_MMA(TYPE, NAME)                                               \
  INLINE void mma(TYPE, float* d, const u32* a, const u32* b) {              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME               \
        ".f32 "                                                              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
  }
DEFINE_MMA(Half, "f16")
DEFINE_MMA(BFloat16, "bf16")
