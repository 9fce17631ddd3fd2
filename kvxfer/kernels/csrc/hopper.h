// Hopper's own instructions: matrix products by a warpgroup of four warps, copies by the tensor
// memory accelerator (TMA), and the barriers that go with them.
#pragma once
#include "ptx.h"

// d[64xN] += a[64x16] b[16xN], in the background. An operand in shared memory is given by a
// descriptor, and `a` may be in registers instead. Without ADD, the product replaces d.
template <class E, int N>
struct Wgmma;

#define D8(M, i) \
  M(d[i]), M(d[i + 1]), M(d[i + 2]), M(d[i + 3]), M(d[i + 4]), M(d[i + 5]), M(d[i + 6]), M(d[i + 7])
#define D_64(M) D8(M, 0), D8(M, 8), D8(M, 16), D8(M, 24)
#define D_80(M) D_64(M), D8(M, 32)
#define D_128(M) D_80(M), D8(M, 40), D8(M, 48), D8(M, 56)
#define TEXT_64                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TEXT_80 TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TEXT_128                                                   \
  TEXT_80                                                          \
  ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
  "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ISSUE(NAME, N, BEFORE, AFTER, ...)                                                     \
  if constexpr (ADD)                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." NAME "." NAME " {" TEXT_##N \
                 "}, " BEFORE ", 1, 1, 1, " AFTER ";"                                          \
                 : D_##N("+f")                                                                 \
                 : __VA_ARGS__, "n"(int(TRANSPOSE_B)));                                        \
  else                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." NAME "." NAME " {" TEXT_##N \
                 "}, " BEFORE ", 0, 1, 1, " AFTER ";"                                          \
                 : D_##N("=f")                                                                 \
                 : __VA_ARGS__, "n"(int(TRANSPOSE_B)))
#define DEFINE_WGMMA(TYPE, NAME, N, X0, X1, X2, X3, X4, X5)                                        \
  template <>                                                                                      \
  struct Wgmma<TYPE, N> {                                                                          \
    template <bool ADD, bool TRANSPOSE_B>                                                          \
    static INLINE void issue(float* d, u64 a, u64 b) {                                             \
      ISSUE(NAME, N, X0 ", " X1, "0, " X2, "l"(a), "l"(b));                                        \
    }                                                                                              \
    template <bool ADD, bool TRANSPOSE_B>                                                          \
    static INLINE void issue(float* d, const u32* a, u64 b) {                                      \
      ISSUE(NAME, N, "{" X0 ", " X1 ", " X2 ", " X3 "}, " X4, X5, "r"(a[0]), "r"(a[1]), "r"(a[2]), \
            "r"(a[3]), "l"(b));                                                                    \
    }                                                                                              \
  };
#define DEFINE_WIDTH(...) \
  DEFINE_WGMMA(Half, "f16", __VA_ARGS__) DEFINE_WGMMA(BFloat16, "bf16", __VA_ARGS__)
DEFINE_WIDTH(64, "%32", "%33", "%34", "%35", "%36", "%37")
DEFINE_WIDTH(80, "%40", "%41", "%42", "%43", "%44", "%45")
DEFINE_WIDTH(128, "%64", "%65", "%66", "%67", "%68", "%69")

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int GROUPS_LEFT = 0>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(GROUPS_LEFT) : "memory");
}

// Keeps the compiler from moving a use of a register across the calls above.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

template <class E, int N>
INLINE void pin(E (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(registers[i]);
}

// Orders this thread's writes to shared memory before what wgmma and the TMA do there.
INLINE void show_writes_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier, by its address. A phase ends when all arrivals and all expected bytes have come.
struct Barrier {
  u32 address;

  INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  INLINE void arrive_and_expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of a phase, given by its parity. A new barrier has just ended an odd one.
  INLINE void wait(u32 parity) const {
    asm volatile(
        "{\n.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

INLINE void wait_at(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
INLINE void arrive_at(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// True in one lane of the warp.
INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(chosen));
  return chosen;
}

struct alignas(64) TensorMap {
  u8 opaque[128];
};

// Starts copying the box at these coordinates. What lies outside the tensor arrives as zeros.
INLINE void copy_box(u32 shared, const TensorMap& map, const int (&at)[5], Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(landed.address)
      : "memory");
}

INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Warpgroups trade registers.
template <int REGISTERS>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
