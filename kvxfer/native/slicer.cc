#include "slicer.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "event_queue.h"

namespace kvxfer {
namespace {

// Adds the fragments that each segment starts in some planes of one shape. Most have copies of the
// same form.
void count_fragments(const Shape shape, u64 planes, const Segment* segments, u32 count, Mode view,
                     u64* out) {
  i64 fragments = 0, bytes = 0, src_bytes = 0, src_end = -1, dst_end = -1;
  for (u32 i = 0; i < count; ++i) {
    const Segment& segment = segments[i];
    if (!i || segment.rows != segments[i - 1].rows) {
      const StridedCopy strided = make_copy(shape, segment, view);
      fragments = strided.fragments(), bytes = strided.bytes, src_bytes = bytes * strided.wide;
    }
    const i64 src = shape.src.at(segment.src_block, segment.src_row);
    const i64 dst = shape.dst.at(segment.dst_block, segment.dst_row);
    const bool joined = (view == kUnpack || src == src_end) & (view == kPack || dst == dst_end);
    out[i] += planes * (fragments - joined);
    src_end = fragments == 1 ? src + src_bytes : -1, dst_end = fragments == 1 ? dst + bytes : -1;
  }
}

bool same_shape(const Plane& a, const Plane& b) {
  static_assert(std::has_unique_object_representations_v<Shape>);
  return !std::memcmp(&a.shape, &b.shape, sizeof(Shape));
}

void require(bool holds, const char* what) {
  if (!holds) throw WorkerError(kViolated, std::string("the peer sent a frame ") + what);
}

}  // namespace

Slicer::Slicer(std::vector<Layer> layers, bool both_sides, Tuning tuning, bool sending,
               bool copy_at_end)
    : layers_(std::move(layers)),
      tuning_(tuning),
      both_sides_(both_sides),
      sending_(sending),
      copy_at_end_(copy_at_end) {
  const Layer* last = nullptr;
  for (Layer& layer : layers_) {
    if (layer.planes.empty() || layer.planes.size() > kMaxParts) {
      throw std::invalid_argument("a layer has too few or too many parts");
    }
    for (const Plane& plane : layer.planes) layer.row_bytes += plane.shape.row_bytes();
    layer.like_last = last && last->overlap == layer.overlap &&
                      std::equal(layer.planes.begin(), layer.planes.end(), last->planes.begin(),
                                 last->planes.end(), same_shape);
    last = &layer;
  }
}

std::shared_ptr<Job> Slicer::make_job(const std::vector<u32>& totals, int only_layer) const {
  auto job = std::make_shared<Job>();
  for (u32 total : totals) {
    Table& table = job->tables.emplace_back();
    table.total = total;
    table.segments.reset(new Segment[total]);
    table.fragments_before.reset(new u64[total + 1]);
    table.fragments_before[0] = 0;
  }
  job->layers.resize(layers_.size());
  for (u32 i = 0; i < layers_.size(); ++i) {
    const u32 total = totals.at(layers_[i].overlap);
    job->layers[i].wanted = total && (only_layer < 0 || u32(only_layer) == i);
    job->remaining += job->layers[i].wanted ? total : 0;
  }
  job->untaken = job->remaining;
  return job;
}

Slicer::Addition Slicer::prepare(Job& job, u32 overlap, const Segment* segments, u32 count) const {
  Table& table = job.tables.at(overlap);
  if (count > table.total - table.known) throw std::invalid_argument("more segments than planned");
  const Layer& layer = *std::find_if(layers_.begin(), layers_.end(),
                                     [&](const Layer& each) { return each.overlap == overlap; });
  Segment* const added = &table.segments[table.known];
  std::copy_n(segments, count, added);
  if (table.known) {
    const u32 rows_before = added[-1].position + added[-1].rows;
    for (u32 i = 0; i < count; ++i) added[i].position += rows_before;
  }
  u64* const fragments = &table.fragments_before[table.known];
  std::fill_n(fragments + 1, count, 0);
  // Only the sides that this endpoint addresses can split a fragment.
  const Mode view = both_sides_ ? kDirect : sending_ ? kPack : kUnpack;
  for (auto first = layer.planes.begin(); first != layer.planes.end();) {
    const auto alike = [&](const Plane& plane) { return same_shape(plane, *first); };
    const auto next = std::find_if_not(first, layer.planes.end(), alike);
    count_fragments(first->shape, next - first, segments, count, view, fragments + 1);
    first = next;
  }
  std::partial_sum(fragments, fragments + count + 1, fragments);
  const u64 bytes = (added[count - 1].position + added[count - 1].rows) * layer.row_bytes;
  // Neither a socket nor a NIC converts numbers.
  const bool narrows = sending_ && layer.planes[0].shape.narrows(kPack);
  return {narrows || bytes / fragments[count] < tuning_.pack_below, bytes * layers_.size()};
}

u32 Slicer::available(const Job& job, u32 index) const {
  const Layer& layer = layers_[index];
  const Table& table = job.tables[layer.overlap];
  if (!job.layers[index].wanted || !table.known) return 0;
  const u32 watermark = job.slot->watermarks()[layer.watermark].load();
  const Segment* const first = table.segments.get();
  if (first[table.known - 1].end <= watermark) return table.known;
  if (first[0].end > watermark) return 0;
  return std::partition_point(first, first + table.known,
                              [&](const Segment& segment) { return segment.end <= watermark; }) -
         first;
}

std::optional<Range> Slicer::first_ready(const Job& job) const {
  for (u32 i = layers_.size(); copy_at_end_ && i--;) {
    if (job.layers[i].wanted && available(job, i) < job.tables[layers_[i].overlap].total)
      return std::nullopt;
  }
  for (u32 i = 0; i < layers_.size(); ++i) {
    const u32 taken = job.layers[i].taken;
    if (taken == job.tables[layers_[i].overlap].known) continue;
    if (const u32 segments = available(job, i); segments > taken) return Range{i, taken, segments};
  }
  return std::nullopt;
}

u64 Slicer::limit(const Job& job, u32 layer, bool packed) const {
  packed |= job.tables[layers_[layer].overlap].packed;
  return packed ? tuning_.packed_bytes : tuning_.direct_bytes;
}

Frame Slicer::first_part(const Job& job, Range range, u64 limit) const {
  auto [layer, begin, end] = range;
  const Segment* const segments = job.tables[layers_[layer].overlap].segments.get();
  const auto bytes_to = [&](const Segment& last) -> u64 {
    const i64 rows = last.position + last.rows - segments[range.begin].position;
    return rows * layers_[range.layer].row_bytes;
  };
  if (const u64 all = bytes_to(segments[end - 1]); all > limit) {
    // Equal parts, so that no sliver is left over.
    const u64 parts = (all + limit - 1) / limit;
    const u64 part = std::min(limit, all / parts + bytes_to(segments[begin]));
    end = std::partition_point(segments + begin + 1, segments + end,
                               [&](const Segment& last) { return bytes_to(last) <= part; }) -
          segments;
  }
  return {job.epoch, layer, 1, begin, end - begin, bytes_to(segments[end - 1])};
}

std::optional<Frame> Slicer::cut(Job& job, bool packed) const {
  if (!job.undelivered.empty()) {
    Range& range = job.undelivered.front();
    const Frame frame = first_part(job, range, limit(job, range.layer, packed));
    if ((range.begin += frame.segments) == range.end) job.undelivered.pop_front();
    return frame;
  }
  const auto ready = first_ready(job);
  if (!ready) return std::nullopt;
  const u32 first = ready->layer;
  const u64 most = limit(job, first, packed);
  Frame frame = first_part(job, *ready, most);
  const u32 end = ready->begin + frame.segments;
  u32 last = first + 1;
  while (end == ready->end && last < layers_.size() && layers_[last].like_last &&
         (last - first + 1) * frame.bytes <= most && job.layers[last].taken == ready->begin &&
         available(job, last) >= end) {
    ++last;
  }
  for (u32 i = first; i < last; ++i) job.layers[i].taken = end;
  frame.layers = last - first, frame.bytes *= frame.layers;
  return frame;
}

void Slicer::put_back(Job& job, const Frame& frame) const {
  const u32 end = frame.first_segment + frame.segments;
  for (u32 i = 0; i < frame.layers; ++i)
    job.undelivered.push_back({frame.first_layer + i, frame.first_segment, end});
}

void Slicer::check_length(const Frame& frame) const {
  require(frame.bytes <= std::max(tuning_.direct_bytes, tuning_.packed_bytes), "that is too long");
}

void Slicer::accept(Job& job, const Frame& frame) const {
  const u64 last = u64(frame.first_layer) + frame.layers,
            end = u64(frame.first_segment) + frame.segments;
  require(frame.layers && last <= layers_.size(), "for layers that we do not share");
  const Layer& layer = layers_[frame.first_layer];
  const Table& table = job.tables[layer.overlap];
  require(frame.segments && end <= table.known, "beyond the granted blocks");
  const Segment& tail = table.segments[end - 1];
  const u64 rows = tail.position + tail.rows - table.segments[frame.first_segment].position;
  require(frame.bytes == rows * layer.row_bytes * frame.layers, "of the wrong length");
  for (u32 i = frame.first_layer; i < last; ++i) {
    Progress& progress = job.layers[i];
    require(progress.wanted && (i == frame.first_layer || layers_[i].like_last),
            "for layers that were not granted together");
    // Paths overtake each other, so ranges ahead of `taken` wait in `early`.
    auto next = job.early.lower_bound({i, u32(end)});
    const bool overlaps = next != job.early.begin() && std::prev(next)->first.first == i &&
                          std::prev(next)->second > frame.first_segment;
    require(frame.first_segment >= progress.taken && !overlaps, "twice");
    if (frame.first_segment > progress.taken) {
      job.early[{i, frame.first_segment}] = end;
      continue;
    }
    progress.taken = end;
    for (; next != job.early.end() && next->first == std::pair(i, progress.taken);
         next = job.early.erase(next)) {
      progress.taken = next->second;
    }
  }
}

Slice Slicer::slice(Job& job, const Frame& frame) const {
  const Table& table = job.tables[layers_[frame.first_layer].overlap];
  const u64* const fragments = &table.fragments_before[frame.first_segment];
  return {job.shared_from_this(),
          &layers_[frame.first_layer],
          frame,
          &table.segments[frame.first_segment],
          (fragments[frame.segments] - fragments[0]) * frame.layers,
          table.packed};
}

}  // namespace kvxfer
