#include "copier.h"

#include <algorithm>
#include <cstring>

#include "narrowing.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvxfer {
namespace {

constexpr u64 kStreamingSlice = 256 << 10;  // smaller slices are better left in the cache
constexpr u32 kSegmentsPerLaunch = 96;
// Small adjacent blocks are joined, for fewer launches. Not further, as a launch gives every
// segment the warps that its longest needs.
constexpr u32 kJoinedBytes = 16 << 10;

// Whether `next` starts at the row after the last of `last`, in every part and on both sides.
bool continues(const Launch& launch, const Segment& last, const Segment& next) {
  const auto follows = [](const Strides& strides, i64 blocks, i64 rows) {
    return blocks * strides.block + rows * strides.row == 0;
  };
  return std::all_of(launch.shapes, launch.shapes + launch.parts, [&](const Shape& shape) {
    return follows(shape.src, i64(next.src_block) - last.src_block,
                   i64(next.src_row) - last.src_row - i64(last.rows) * shape.src_step) &&
           follows(shape.dst, i64(next.dst_block) - last.dst_block,
                   i64(next.dst_row) - last.dst_row - i64(last.rows) * shape.dst_step);
  });
}

// Takes the next segment, with those that continue it for up to `most_rows` in all.
Segment take_run(const Launch& launch, const Segment*& next, const Segment* end, u32 most_rows) {
  const auto next_blocks = [](const Segment& a, const Segment& b) {
    return b.src_block == a.src_block + 1 && b.dst_block == a.dst_block + 1 &&
           b.src_row == a.src_row && b.dst_row == a.dst_row && b.rows == a.rows;
  };
  Segment run = *next++;
  // Once one step to the next blocks continues the run, each such step after it does.
  for (bool stepping = false; next != end && run.rows + next->rows <= most_rows; ++next) {
    const bool step = next_blocks(next[-1], *next);
    if (!(stepping && step) && !continues(launch, next[-1], *next)) break;
    run.rows += next->rows, stepping = step;
  }
  return run;
}

#if defined(__x86_64__)
const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));

// Stores that bypass the cache spare the read of each destination line, which is a third of the
// memory traffic. memcpy uses them only for copies far larger than a block.
__attribute__((target("avx2"))) void stream_lines(char* to, const char* from, u64 bytes) {
  for (u64 at = 0; at < bytes; at += 64) {
    const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
    const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at + 32));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at + 32), high);
  }
}
#endif

void copy_fragment(u64 src, u64 dst, u64 bytes, [[maybe_unused]] bool streaming) {
  char* const to = reinterpret_cast<char*>(dst);
  const char* const from = reinterpret_cast<const char*>(src);
#if defined(__x86_64__)
  if (streaming && kHasAvx2 && (dst | bytes) % 64 == 0) return stream_lines(to, from, bytes);
#endif
  std::memcpy(to, from, bytes);
}

// Copies run a few fragments behind the walk, which prefetches: the hardware cannot guess where
// the next scattered fragment starts.
void copy_on_host(const Slice& slice, Mode mode, u64 dense) {
  struct Fragment {
    u64 src, dst, bytes;
    const Plane* plane;
  };
  constexpr u64 kAhead = 8;
  const bool streaming = mode != kPack && slice.frame.bytes >= kStreamingSlice;
  Fragment queue[kAhead];
  u64 count = 0;
  const bool narrows = slice.narrows(mode);
  const auto run = [&](const Fragment& f) {
    narrows ? narrow_on_host(f.plane->shape, f.plane->scale, f.src, f.dst, f.bytes)
            : copy_fragment(f.src, f.dst, f.bytes, streaming);
  };
  for_each_plane(slice, mode, dense, [&](u32, u32, const Plane& plane, u64 from, u64 to) {
    walk_plane(slice, mode, plane.shape, from, to, [&](u64 src, u64 dst, u64 bytes) {
      for (u64 at = 0; at < std::min<u64>(bytes << narrows, 512); at += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(src + at), 0, 2);
      }
      if (count >= kAhead) run(queue[count % kAhead]);
      queue[count++ % kAhead] = {src, dst, bytes, &plane};
    });
  });
  for (u64 i = count - std::min(count, kAhead); i < count; ++i) run(queue[i % kAhead]);
  std::atomic_thread_fence(std::memory_order_seq_cst);
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

template <typename Word>
inline u64 sum_of(const char* data, u64 bytes, u64 key) {
  u64 sum = 0;
  for (u64 i = 0; i < bytes / sizeof(Word); ++i, key += kKeyStep) {
    Word word;
    std::memcpy(&word, data + i * sizeof(Word), sizeof(Word));
    sum += word_term(word, key);
  }
  return sum;
}

#if defined(__x86_64__)
// `word_term` for four words of 8 bytes at once, which compilers do not vectorize well.
__attribute__((target("avx2"))) u64 sum_vectors(const char* data, u64 bytes, u64 key) {
  const __m256i step = _mm256_set1_epi64x(4 * kKeyStep);
  __m256i keys = _mm256_setr_epi64x(key, key + kKeyStep, key + 2 * kKeyStep, key + 3 * kKeyStep);
  __m256i sums = _mm256_setzero_si256();
  for (u64 at = 0; at < bytes; at += 32, keys = _mm256_add_epi64(keys, step)) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data + at));
    const __m256i keyed = words ^ keys;
    const __m256i products = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
    sums = _mm256_add_epi64(sums, _mm256_add_epi64(products, _mm256_shuffle_epi32(words, 0xB1)));
  }
  return u64(sums[0]) + sums[1] + sums[2] + sums[3];
}
#endif

u64 sum_words(const char* data, u64 bytes, u32 word_bytes, u64 key) {
#if defined(__x86_64__)
  if (word_bytes == 8 && bytes % 32 == 0 && kHasAvx2) return sum_vectors(data, bytes, key);
#endif
  switch (word_bytes) {
    case 8:
      return sum_of<u64>(data, bytes, key);
    case 4:
      return sum_of<u32>(data, bytes, key);
    case 2:
      return sum_of<unsigned short>(data, bytes, key);
    default:
      return sum_of<unsigned char>(data, bytes, key);
  }
}

// The sum of what `count` of a plane's numbers become.
u64 sum_narrowed(const Plane& plane, u64 src, u64 count, u64 key) {
  char narrowed[4096];
  const u32 word = plane.shape.word_bytes();
  u64 sum = 0;
  for (u64 at = 0; at < count; at += sizeof narrowed) {
    const u64 bytes = std::min<u64>(count - at, sizeof narrowed);
    narrow_on_host(plane.shape, plane.scale, src + 2 * at, u64(narrowed), bytes);
    sum += sum_words(narrowed, bytes, word, key + at / word * kKeyStep);
  }
  return sum;
}

}  // namespace

Copier::Copier(Device* device, StagingTuning staging) : device_(device), staging_(staging) {
  if (!device_) return;
  if (staging.scratch_bytes) scratch_ = u64(device_->allocate(staging.scratch_bytes));
  workspace_ = device_->take_workspace();
}

Copier::~Copier() {
  if (device_) device_->give_back(workspace_);
}

// Calls run(launch, first layer, layers) for as few launches as hold the slice.
template <typename Run>
void Copier::for_each_launch(const Slice& slice, Mode mode, u64 dense, Run&& run) {
  Launch launch;
  launch.mode = mode;
  launch.parts = slice.layers[0].planes.size();
  bases_.clear();
  for_each_plane(slice, mode, dense, [&](u32, u32 part, const Plane& plane, u64 src, u64 dst) {
    launch.shapes[part] = plane.shape;
    bases_.insert(bases_.end(), {src, dst});
    if (launch.narrows()) bases_.push_back(as_bits(plane.scale));
  });
  const u32 layer_words = launch.plane_words() * launch.parts;
  const u32 most_rows = mode == kDirect ? kJoinedBytes / launch.shapes[0].row_bytes() : 0;
  Segment segments[kSegmentsPerLaunch];
  for (const Segment *next = slice.segments, *end = next + slice.frame.segments; next != end;) {
    for (launch.segments = 0; next != end && launch.segments < kSegmentsPerLaunch;) {
      segments[launch.segments++] = take_run(launch, next, end, most_rows);
    }
    std::memcpy(launch.words, segments, launch.segments * sizeof(Segment));
    u32 rows = 0;
    for (u32 i = 0; i < launch.segments; ++i) rows = std::max(rows, segments[i].rows);
    launch.tiles_before[0] = 0;
    for (u32 part = 0; part < launch.parts; ++part) {
      const u32 tiles = (rows * launch.shapes[part].row_bytes() + kTileBytes - 1) / kTileBytes;
      launch.tiles_before[part + 1] = launch.tiles_before[part] + tiles;
    }
    const u32 used = Launch::segment_words(launch.segments);
    const u32 most = (kLaunchWords - used) / layer_words;
    for (u32 layer = 0; layer < slice.frame.layers; layer += most) {
      const u32 layers = std::min(most, slice.frame.layers - layer);
      std::copy_n(&bases_[layer * layer_words], layers * layer_words, launch.words + used);
      run(launch, layer, layers);
    }
  }
}

void Copier::launch(const Slice& slice, Mode mode, u64 dense) {
  for_each_launch(slice, mode, dense, [&](Launch& launch, u32, u32 layers) {
    device_->move(launch, layers, workspace_.stream);
  });
}

// Returns false if they are too small for that or must be narrowed, or the driver cannot.
bool Copier::copy_fragments(const Slice& slice, Mode mode, u64 dense) {
  if (!staging_.batch_from || slice.frame.bytes < slice.fragments * staging_.batch_from)
    return false;
  if (slice.narrows(mode)) return false;
  batch_.dsts.clear(), batch_.srcs.clear(), batch_.sizes.clear();
  walk(slice, mode, dense, [&](u64 src, u64 dst, u64 bytes) {
    batch_.dsts.push_back(dst), batch_.srcs.push_back(src), batch_.sizes.push_back(bytes);
  });
  return device_->copy_batch(batch_, workspace_.stream);
}

// The stream's order keeps one slice out of the scratch until the one before has left it.
void Copier::enqueue(const Slice& slice, Mode mode, u64 dense) {
  const u64 bytes = slice.frame.bytes;
  if (mode != kDirect && copy_fragments(slice, mode, dense)) return;
  if (mode == kDirect || bytes > staging_.scratch_bytes) return launch(slice, mode, dense);
  if (mode == kUnpack) device_->copy(scratch_, dense, bytes, workspace_.stream);
  launch(slice, mode, scratch_);
  if (mode == kPack) device_->copy(dense, scratch_, bytes, workspace_.stream);
}

Completion Copier::start(const Slice& slice, Mode mode, char* dense) {
  if (!device_) return copy_on_host(slice, mode, u64(dense)), Completion();
  enqueue(slice, mode, u64(dense));
  return {*device_, workspace_.stream};
}

void Copier::copy(const Slice& slice, Mode mode, char* dense) {
  if (!device_) return copy_on_host(slice, mode, u64(dense));
  enqueue(slice, mode, u64(dense));
  device_->synchronize(workspace_.stream);
}

void Copier::copy_nearby(const Slice& slice, Mode mode, u64 dense) {
  if (!device_) return copy_on_host(slice, mode, dense);
  launch(slice, mode, dense);
  device_->synchronize(workspace_.stream);
}

void Copier::settle() {
  if (device_) device_->settle(workspace_.stream);
}

std::vector<u64> Copier::checksum(const Slice& slice, Mode side) {
  std::vector<u64> sums(slice.frame.layers);
  if (device_) {
    for_each_launch(slice, side, 0, [&](Launch& launch, u32 first, u32 layers) {
      device_->checksum(launch, layers, workspace_);
      for (u32 i = 0; i < layers; ++i) sums[first + i] += workspace_.host_sums[i];
    });
    return sums;
  }
  const bool source = side == kPack;
  for_each_plane(slice, side, 0, [&](u32 layer, u32 part, const Plane& plane, u64 src, u64 dst) {
    const Shape& shape = plane.shape;
    const u32 word = shape.word_bytes();
    walk_plane(slice, side, shape, source ? src : 0, source ? 0 : dst,
               [&](u64 from, u64 to, u64 n) {
                 const u64 key = word_key(part, (source ? to : from) >> __builtin_ctz(word));
                 const auto* const data = reinterpret_cast<const char*>(source ? from : to);
                 sums[layer] += shape.narrows(side) ? sum_narrowed(plane, from, n, key)
                                                    : sum_words(data, n, word, key);
               });
  });
  return sums;
}

std::vector<char> Copier::gather(const std::vector<u64>& addresses, u32 bytes) {
  constexpr size_t kRoom = kLaunchWords * sizeof(u64);  // the workspace's pinned memory
  if (!bytes || bytes > kRoom) throw std::invalid_argument("too few or too many bytes to gather");
  // Each address is a layer of one row.
  const Strides strides{bytes, bytes, bytes, 1};
  const Shape shape{strides, strides, 1, bytes, 1, 0};
  const Segment row{0, 0, 0, 0, 1, 0, 1};
  std::vector<Layer> layers;
  for (u64 address : addresses) layers.push_back({0, 0, {Plane{address, 0, shape}}});
  std::vector<char> gathered(layers.size() * bytes);
  for (size_t first = 0; first < layers.size(); first += kRoom / bytes) {
    const u32 count = std::min(kRoom / bytes, layers.size() - first);
    const Frame frame{0, 0, count, 0, 1, u64(count) * bytes};
    char* const out = &gathered[first * bytes];
    char* const dense = device_ ? reinterpret_cast<char*>(workspace_.host_sums) : out;
    copy({nullptr, &layers[first], frame, &row, count, true}, kPack, dense);
    if (device_) std::memcpy(out, dense, frame.bytes);
  }
  return gathered;
}

}  // namespace kvxfer
