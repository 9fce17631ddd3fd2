// Rotates Q and K in place and, with STORE, writes K and V to their pools.
// A thread takes two vectors of one head, half the rotary width apart, so that a warp's accesses
// are contiguous in both styles.
#include "common.h"

using T = ELEMENT_T;

struct Params {
#if SCALE_TENSORS
  const float *k_scale, *v_scale;
#endif
  const POSITIONS_T* positions;
#if STORE
  const INDICES_T* indices;
#endif
  const TABLE_T* table;
  T *q, *k;
#if STORE
  T* v;
  CACHE_T *k_pool, *v_pool;
#endif
#if SCALE_TENSORS
  i64 k_scale_stride, v_scale_stride;
#elif STORE
  double k_scale, v_scale;
#endif
  i64 positions_stride;
#if STORE
  i64 indices_stride;
#endif
  i64 table_stride, angle_stride;
  RowStrides q_strides, k_strides;
#if STORE
  RowStrides v_strides;
  PoolStrides k_pool_strides, v_pool_strides;
#endif
  i64 tokens, known_positions, slots;
};

using Elements = Vector<T, VECTOR>;
constexpr int HALF = ROTARY_DIM / 2;
constexpr int PER_HEAD = ((STORE ? DIM : ROTARY_DIM) + 2 * VECTOR - 1) / (2 * VECTOR);
constexpr int PER_TOKEN = PER_HEAD * (Q_HEADS + (STORE ? 2 : 1) * KV_HEADS);
// Whether element i of one vector turns with element i of the other, or with its own neighbour.
constexpr bool ACROSS = NEOX || VECTOR == 1;

// Vectors are contiguous, which spares a multiplication.
template <int LENGTH>
INLINE i64 step(int elements, i64 stride) { return LENGTH > 1 ? elements : elements * stride; }

// The cosines and sines of a thread's VECTOR pairs.
struct Angles {
  float cosines[VECTOR], sines[VECTOR];

  INLINE void read(const Params& p, i64 position, int first) {
    const TABLE_T* row = p.table + position * p.table_stride;
    constexpr int RUN = ACROSS ? VECTOR : VECTOR / 2, LENGTH = RUN < TABLE_VECTOR ? RUN : TABLE_VECTOR;
#pragma unroll
    for (int i = 0; i < VECTOR; i += LENGTH) {
      const int angle = ACROSS ? first + i : (i / RUN * HALF + first) / 2 + i % RUN;
      const auto cosine = load<LENGTH>(row + step<TABLE_VECTOR>(angle, p.angle_stride));
      const auto sine = load<LENGTH>(row + step<TABLE_VECTOR>(HALF + angle, p.angle_stride));
#pragma unroll
      for (int j = 0; j < LENGTH; ++j) cosines[i + j] = to_float(cosine.at[j]), sines[i + j] = to_float(sine.at[j]);
    }
  }
};

INLINE void turn(float& x, float& y, float cosine, float sine) {
  const float turned = x * cosine - y * sine;
  y = y * cosine + x * sine;
  x = turned;
}

INLINE void rotate(const Angles& angles, Elements (&data)[2]) {
  float x[2][VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) x[0][i] = to_float(data[0].at[i]), x[1][i] = to_float(data[1].at[i]);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const int side = 2 * i / VECTOR, at = 2 * i % VECTOR;
    if constexpr (ACROSS) {
      turn(x[0][i], x[1][i], angles.cosines[i], angles.sines[i]);
    } else {
      turn(x[side][at], x[side][at + 1], angles.cosines[i], angles.sines[i]);
    }
  }
  data[0] = round_all<T>(x[0]);
  data[1] = round_all<T>(x[1]);
}

INLINE void cache(T* to, const Elements& data, float) { save(to, data); }

template <class Small>
INLINE void cache(Small* to, const Elements& data, float scale) {
  float x[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) x[i] = to_float(data.at[i]) / scale;
  save(to, round_all<Small>(x));
}

extern "C" __global__ void rope(const Params p) {
  const u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 token = item / PER_TOKEN;
  const int in_token = item % PER_TOKEN, first = in_token % PER_HEAD * VECTOR;
  int head = in_token / PER_HEAD;
  const bool is_q = head < Q_HEADS, is_v = STORE && head >= Q_HEADS + KV_HEADS;
  const bool rotary = 2 * VECTOR * PER_HEAD == ROTARY_DIM || first < HALF;
  if (token >= p.tokens || (is_q && !rotary)) return;

  // Beyond the rotary width, which is only copied, the last vector may lack a partner.
  int dims[2] = {first, HALF + first};
  if (!rotary) dims[0] = HALF + first, dims[1] = PER_HEAD * VECTOR + first;
  if (rotary && !NEOX && VECTOR == 1) dims[0] = 2 * first, dims[1] = 2 * first + 1;
  if (DIM % (2 * VECTOR) != 0 && dims[1] >= DIM) dims[1] = dims[0];

  T* row = is_q ? p.q : p.k;
  RowStrides strides = is_q ? p.q_strides : p.k_strides;
  if (!is_q) head -= Q_HEADS;
#if STORE
  if (is_v) row = p.v, strides = p.v_strides, head -= KV_HEADS;
  const PoolStrides pool_strides = is_v ? p.v_pool_strides : p.k_pool_strides;
  CACHE_T* pool = (is_v ? p.v_pool : p.k_pool) + head * pool_strides.head;
#endif
  row += token * strides.token + head * strides.head;
  T* const at[2] = {row + step<VECTOR>(dims[0], strides.dim), row + step<VECTOR>(dims[1], strides.dim)};
  prefetch(at[0]);
  prefetch(at[1]);

  // The position seldom comes from the kernel just before. Guessing it lets all loads go at once.
  const POSITIONS_T* position_at = p.positions + token * p.positions_stride;
  const bool turns = rotary && !is_v;
  let_next_kernel_start();
  const i64 guess = *position_at;
  const bool guessed = turns && within(guess, p.known_positions);
  wait_for_previous_kernel();
  Angles angles;
  if (guessed) angles.read(p, guess, first);
  const i64 position = *position_at;
#if STORE
  const i64 slot = p.indices[token * p.indices_stride];
  const bool padding = slot < 0, valid = within(slot, p.slots) & within(position, p.known_positions);
#else
  const bool padding = position < 0, valid = within(position, p.known_positions);
#endif
  Elements data[2] = {load<VECTOR>(at[0]), load<VECTOR>(at[1])};
  if (!valid) {
    if (!padding && in_token == 0) count_out_of_range();
    return;
  }
  if (turns) {
    if (position != guess) angles.read(p, position, first);
    rotate(angles, data);
    save(at[0], data[0]);
    save(at[1], data[1]);
  }
#if STORE
  if (is_q) return;
#if SCALE_TENSORS
  const float scale = is_v ? p.v_scale[head * p.v_scale_stride] : p.k_scale[head * p.k_scale_stride];
#else
  const float scale = is_v ? p.v_scale : p.k_scale;
#endif
  pool += slot_offset<PAGE_SIZE>(pool_strides, slot);
  cache(pool + step<VECTOR>(dims[0], pool_strides.dim), data[0], scale);
  cache(pool + step<VECTOR>(dims[1], pool_strides.dim), data[1], scale);
#endif
}
