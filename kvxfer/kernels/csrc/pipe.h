// A ring of STAGES slots in shared memory, between warps that fill them and warps that read them.
#pragma once
#include "hopper.h"

// Each warp keeps its own place in the ring, and LANES of its lanes arrive. One is quicker, but
// compute-sanitizer cannot tell that it speaks for what the others have read or written.
template <int STAGES, int SLOT_BYTES, int LANES>
class Pipe {
  const u32 slots, barriers;
  u32 stage = 0, lap = 0;

  INLINE Barrier emptied() const { return {barriers + 16 * stage + 8}; }

  static INLINE void arrive(Barrier barrier) {
    __syncwarp();
    if (threadIdx.x % 32 < LANES) barrier.arrive();
  }

 public:
  static constexpr int BYTES = STAGES * SLOT_BYTES;
  static_assert(STAGES <= 4, "the barriers have 64 bytes");

  INLINE Pipe(u32 slots, u32 barriers) : slots(slots), barriers(barriers) {}

  INLINE void init(u32 filling_warps, u32 reading_warps) const {
    for (int i = 0; i < STAGES; ++i) {
      Barrier{barriers + 16 * i}.init(LANES * filling_warps);
      Barrier{barriers + 16 * i + 8}.init(LANES * reading_warps);
    }
  }

  INLINE u32 slot() const { return slots + stage * SLOT_BYTES; }
  INLINE Barrier filled() const { return {barriers + 16 * stage}; }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }

  // A filling warp's calls. After copies that complete on `filled()`, it only has to `advance`.
  INLINE u32 wait_for_room() const { return emptied().wait(lap ^ 1), slot(); }
  INLINE void publish() { arrive(filled()), advance(); }

  // A reading warp's calls.
  INLINE u32 wait() const { return filled().wait(lap), slot(); }
  INLINE void release() { arrive(emptied()), advance(); }
};
