#include "channel.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace kvxfer {
namespace {

// Adds the fragments that each segment starts in one plane. Most have copies of the same form.
void count_fragments(const Shape shape, const Segment* segments, u32 count, Mode view, u64* out) {
  StridedCopy strided{};
  i64 src_end = -1, dst_end = -1;
  for (u32 i = 0; i < count; ++i) {
    const Segment& segment = segments[i];
    if (!i || segment.rows != segments[i - 1].rows) strided = make_copy(shape, segment, view);
    const i64 src = segment.src_block * shape.src.block + segment.src_row * shape.src.row;
    const i64 dst = segment.dst_block * shape.dst.block + segment.dst_row * shape.dst.row;
    out[i] += strided.fragments() -
              ((view == kUnpack || src == src_end) & (view == kPack || dst == dst_end));
    const bool whole = strided.fragments() == 1;
    src_end = whole ? src + strided.bytes : -1, dst_end = whole ? dst + strided.bytes : -1;
  }
}

bool same_shape(const Plane& a, const Plane& b) {
  static_assert(std::has_unique_object_representations_v<Shape>);
  return !std::memcmp(&a.shape, &b.shape, sizeof(Shape));
}

}  // namespace

Channel::Channel(u64 id, std::vector<Layer> layers, bool both_sides, Tuning tuning, bool sending,
                 bool checksum, bool copy_at_end, const ProgressTable* table, u32 doorbell,
                 std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events)
    : id_(id),
      layers_(std::move(layers)),
      tuning_(tuning),
      both_sides_(both_sides),
      sending_(sending),
      checksum_(checksum),
      copy_at_end_(copy_at_end),
      table_(table ? table->shared_from_this() : nullptr),
      mapping_(table ? table->mapping() : nullptr),
      doorbell_(table ? &table->doorbell(doorbell) : &own_doorbell_),
      device_(std::move(device)),
      events_(std::move(events)) {
  const Layer* last = nullptr;
  for (Layer& layer : layers_) {
    if (layer.planes.empty() || layer.planes.size() > kMaxParts ||
        (table && (!mapping_ || layer.watermark >= table->num_layers()))) {
      throw std::invalid_argument("the layout map does not fit the progress table");
    }
    for (const Plane& plane : layer.planes) layer.row_bytes += plane.shape.row_bytes();
    layer.like_last = last && last->overlap == layer.overlap &&
                      std::equal(layer.planes.begin(), layer.planes.end(), last->planes.begin(),
                                 last->planes.end(), same_shape);
    last = &layer;
  }
}

void Channel::add(std::unique_ptr<Worker> owned) {
  std::lock_guard lock(workers_mutex_);
  if (stopping()) return;
  Worker* worker = workers_.emplace_back(std::move(owned)).get();
  several_workers_ = workers_.size() > 1;
  threads_.emplace_back([this, worker] {
    pthread_setname_np(pthread_self(), "kvxfer-worker");
    try {
      Device::Scope scope(device_.get());
      Copier copier(device_.get());
      worker->run(*this, copier);
    } catch (const std::exception& error) {
      if (stopping()) return;
      const auto* known = dynamic_cast<const WorkerError*>(&error);
      ++worker->counters.errors;
      events_->post(known ? known->kind : kFailed, id_, 0, error.what());
    }
  });
}

void Channel::stop() {
  std::lock_guard lock(workers_mutex_);
  if (stopping_.exchange(true)) return;
  for (auto& worker : workers_) worker->interrupt();
  doorbell_->ring_all();
  for (std::thread& thread : threads_) thread.join();
}

void Channel::free_workers() {
  counters();
  workers_.clear();
  doorbell_ = &own_doorbell_;
  table_.reset(), mapping_.reset();
}

std::vector<Counters> Channel::counters() {
  if (!workers_.empty()) counted_.clear();
  for (const auto& worker : workers_) {
    const auto& c = worker->counters;
    counted_.push_back({c.nbytes, c.direct, c.packed, c.writes, c.errors});
  }
  return counted_;
}

std::shared_ptr<Job> Channel::start(u64 epoch, const std::vector<u32>& totals, u32 slot,
                                    u64 generation, int only) {
  auto job = std::make_shared<Job>();
  job->epoch = epoch;
  job->slot = table_ ? &table_->slot(slot) : nullptr;
  job->generation = generation;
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
    job->layers[i].wanted = total && (only < 0 || u32(only) == i);
    job->remaining += job->layers[i].wanted ? total : 0;
  }
  if (device_ && table_ && !sending_) doorbell_->ring();  // it wakes while the job is planned
  std::lock_guard lock(mutex_);
  if (!job->remaining || by_epoch_.count(epoch))
    throw std::invalid_argument("an empty or known job");
  by_epoch_[epoch] = jobs_.insert(jobs_.end(), job);
  busy_ = true;
  return job;
}

void Channel::append(Job& job, u32 overlap, const Segment* segments, u32 count) {
  Table& table = job.tables.at(overlap);
  if (count > table.total - table.known) throw std::invalid_argument("more segments than planned");
  if (!count) return;
  const Layer& layer = *std::find_if(layers_.begin(), layers_.end(),
                                     [&](const Layer& each) { return each.overlap == overlap; });
  std::copy_n(segments, count, &table.segments[table.known]);
  u64* const fragments = &table.fragments_before[table.known];
  std::fill_n(fragments + 1, count, 0);
  // Only the sides that this endpoint addresses can split a fragment.
  const Mode view = both_sides_ ? kDirect : sending_ ? kPack : kUnpack;
  for (const Plane& plane : layer.planes) {
    count_fragments(plane.shape, segments, count, view, fragments + 1);
  }
  std::partial_sum(fragments, fragments + count + 1, fragments);
  const u64 bytes = (segments[count - 1].position + segments[count - 1].rows) * layer.row_bytes;
  {
    std::lock_guard lock(mutex_);
    table.known += count;
    table.packed = bytes / fragments[count] < tuning_.pack_below;
    job.exhausted = false;
  }
  const bool small = job.tables.size() == 1 && bytes * layers_.size() <= tuning_.inline_bytes;
  if (table_ && !(small && copy_inline(job))) doorbell_->ring();
}

// Waking a worker would take longer than the copy. Returns true if nothing is left for the workers.
bool Channel::copy_inline(Job& job) {
  Copier copier(nullptr);
  for (Slice slice;; finish(slice, *workers_.at(0), copier)) {
    std::unique_lock lock(mutex_);
    const auto found = by_epoch_.find(job.epoch);
    if (found == by_epoch_.end() || stopping()) return true;
    if (!find_slice(*found->second, slice)) return false;
    lock.unlock();
    copier.copy(slice, kDirect);
  }
}

bool Channel::cancel(u64 epoch) {
  std::lock_guard lock(mutex_);
  const auto found = by_epoch_.find(epoch);
  if (found == by_epoch_.end()) return false;
  Job& job = **found->second;
  job.cancelled = true;
  if (job.in_flight) return false;
  forget(epoch);
  return true;
}

void Channel::forget(u64 epoch) {
  jobs_.erase(by_epoch_.extract(epoch).mapped());
  busy_ = !jobs_.empty();
}

u32 Channel::available(const Job& job, u32 index) const {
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

bool Channel::find_slice(const std::shared_ptr<Job>& job, Slice& slice) {
  const u32 publications = job->slot->publications.load();
  if (job->cancelled || (job->exhausted && job->publications == publications)) return false;
  job->publications = publications;
  job->exhausted = true;
  const u32 count = layers_.size();
  for (u32 i = 0; copy_at_end_ && i < count; ++i) {
    if (job->layers[i].wanted && available(*job, i) < job->tables[layers_[i].overlap].total)
      return false;
  }
  for (u32 first = 0; first < count; ++first) {
    const Table& table = job->tables[layers_[first].overlap];
    const u32 begin = job->layers[first].taken;
    const u32 ready = begin == table.total ? 0 : available(*job, first);
    if (begin >= ready) continue;

    const u64 limit = table.packed ? tuning_.packed_bytes : tuning_.direct_bytes;
    const Segment* const segments = table.segments.get();
    const auto bytes_to = [&](const Segment& last) -> u64 {
      return (last.position + last.rows - segments[begin].position) * layers_[first].row_bytes;
    };
    u32 end = ready;
    if (const u64 all = bytes_to(segments[ready - 1]); all > limit) {
      // Equal parts, so that no sliver is left over.
      const u64 part = std::min(limit, all / (all / limit + 1) + bytes_to(segments[begin]));
      end = std::partition_point(segments + begin + 1, segments + ready,
                                 [&](const Segment& last) { return bytes_to(last) <= part; }) -
            segments;
    }
    const u64 bytes = bytes_to(segments[end - 1]);
    u32 last = first + 1;
    while (end == ready && last < count && layers_[last].like_last &&
           (last - first + 1) * bytes <= limit && job->layers[last].taken == begin &&
           available(*job, last) >= end) {
      ++last;
    }
    for (u32 i = first; i < last; ++i) job->layers[i].taken = end;
    job->exhausted = false;
    slice = hand_out(job,
                     {job->epoch, first, last - first, begin, end - begin, (last - first) * bytes});
    return true;
  }
  return false;
}

std::optional<Slice> Channel::take(bool in_turns) {
  std::unique_lock lock(mutex_);
  Slice slice;
  for (auto place = jobs_.begin(); place != jobs_.end(); ++place) {
    const std::shared_ptr<Job>& job = *place;
    if (!find_slice(job, slice)) continue;
    if (in_turns) jobs_.splice(jobs_.end(), jobs_, place);
    const u64 segments = u64(slice.frame.layers) * slice.frame.segments;
    const bool more = jobs_.size() > 1 || job->remaining > segments;
    lock.unlock();
    if (more && several_workers_)
      doorbell_->ring();  // a ring wakes one worker, which wakes the next
    return slice;
  }
  return std::nullopt;
}

std::optional<Slice> Channel::wait() {
  for (i64 spin_ns = tuning_.spin_ns;;) {
    const u32 seen = doorbell_->count();
    if (stopping()) return std::nullopt;
    if (auto slice = take(/*in_turns=*/false)) return slice;
    doorbell_->wait(seen, spin_ns, (busy_ ? 100 : 1000) * kMillisecond);
    spin_ns = doorbell_->count() == seen ? 0 : tuning_.spin_ns;
  }
}

std::optional<Slice> Channel::claim(const Frame& frame) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw WorkerError(kViolated, std::string("the peer sent a frame ") + what);
  };
  require(frame.bytes <= std::max(tuning_.direct_bytes, tuning_.packed_bytes), "that is too long");
  std::lock_guard lock(mutex_);
  const auto found = by_epoch_.find(frame.epoch);
  if (found == by_epoch_.end() || (*found->second)->cancelled) return std::nullopt;
  const std::shared_ptr<Job>& job = *found->second;

  const u64 last = u64(frame.first_layer) + frame.layers,
            end = u64(frame.first_segment) + frame.segments;
  require(frame.layers && last <= layers_.size(), "for layers that we do not share");
  const Layer& layer = layers_[frame.first_layer];
  const Table& table = job->tables[layer.overlap];
  require(frame.segments && end <= table.known, "beyond the granted blocks");
  const Segment& tail = table.segments[end - 1];
  const u64 rows = tail.position + tail.rows - table.segments[frame.first_segment].position;
  require(frame.bytes == rows * layer.row_bytes * frame.layers, "of the wrong length");
  for (u32 i = frame.first_layer; i < last; ++i) {
    Progress& progress = job->layers[i];
    require(progress.wanted && (i == frame.first_layer || layers_[i].like_last),
            "for layers that were not granted together");
    // Workers overtake each other, so ranges ahead of `taken` wait in `early`.
    auto next = job->early.lower_bound({i, u32(end)});
    const bool overlaps = next != job->early.begin() && std::prev(next)->first.first == i &&
                          std::prev(next)->second > frame.first_segment;
    require(frame.first_segment >= progress.taken && !overlaps, "twice");
    if (frame.first_segment > progress.taken) {
      job->early[{i, frame.first_segment}] = end;
      continue;
    }
    progress.taken = end;
    for (; next != job->early.end() && next->first == std::pair(i, progress.taken);
         next = job->early.erase(next)) {
      progress.taken = next->second;
    }
  }
  return hand_out(job, frame);
}

Slice Channel::hand_out(const std::shared_ptr<Job>& job, Frame frame) {
  const i64 now = now_ns();
  if (!job->in_flight++) job->active_since_ns = now;
  for (u32 i = 0; i < frame.layers; ++i) {
    i64& started = job->layers[frame.first_layer + i].started_ns;
    if (!started) started = now;
  }
  const Table& table = job->tables[layers_[frame.first_layer].overlap];
  const u64* const fragments = &table.fragments_before[frame.first_segment];
  return {job,
          &layers_[frame.first_layer],
          frame,
          &table.segments[frame.first_segment],
          (fragments[frame.segments] - fragments[0]) * frame.layers,
          table.packed};
}

void Channel::finish(Slice& slice, Worker& worker, Copier& copier) {
  std::vector<u64> sums;
  if (checksum_ && !slice.cancelled()) sums = copier.checksum(slice, sending_ ? kPack : kUnpack);
  worker.counters.nbytes += slice.frame.bytes;
  (slice.packed ? worker.counters.packed : worker.counters.direct) += slice.fragments;
  const i64 now = now_ns();
  Job& job = *slice.job;
  std::unique_lock lock(mutex_);
  for (u32 i = 0; i < slice.frame.layers; ++i) {
    Progress& progress = job.layers[slice.frame.first_layer + i];
    progress.ended_ns = now;
    if (!sums.empty()) progress.checksum += sums[i];
  }
  job.bytes += slice.frame.bytes;
  job.remaining -= u64(slice.frame.layers) * slice.frame.segments;
  release(job, lock);
}

void Channel::abandon(Slice& slice) {
  std::unique_lock lock(mutex_);
  release(*slice.job, lock);
}

void Channel::release(Job& job, std::unique_lock<std::mutex>& lock) {
  if (--job.in_flight) return;
  job.wire_ns += now_ns() - job.active_since_ns;
  const bool revoked = job.slot && job.slot->generation.load() != job.generation;
  if (job.remaining && !job.cancelled && !revoked) return;
  const EventKind kind = job.cancelled ? kStopped : revoked ? kRevoked : kMoved;
  forget(job.epoch);  // the slice keeps the job alive
  lock.unlock();
  events_->post(kind, id_, job.epoch);
}

}  // namespace kvxfer
