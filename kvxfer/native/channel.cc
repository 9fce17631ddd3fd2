#include "channel.h"

#include <pthread.h>

#include <algorithm>
#include <numeric>

namespace kvxfer {
namespace {

// Adds the fragments that each segment starts in one plane. Most have the same form of box.
void count_fragments(const Shape shape, const Segment* segments, u32 count, Mode view, u64* out) {
  Box box{};
  i64 src_end = -1, dst_end = -1;
  for (u32 i = 0; i < count; ++i) {
    const Segment& segment = segments[i];
    if (!i || segment.rows != segments[i - 1].rows) box = make_box(shape, segment, view);
    const i64 src = segment.src_block * shape.src.block + segment.src_row * shape.src.row;
    const i64 dst = segment.dst_block * shape.dst.block + segment.dst_row * shape.dst.row;
    out[i] +=
        box.fragments() - ((view == kUnpack || src == src_end) & (view == kPack || dst == dst_end));
    const bool whole = box.fragments() == 1;
    src_end = whole ? src + box.bytes : -1, dst_end = whole ? dst + box.bytes : -1;
  }
}

}  // namespace

Channel::Channel(u64 id, LayoutMap route, Tuning tuning, std::optional<ProgressTable> board, u32 bell,
                 std::shared_ptr<Device> device, std::shared_ptr<EventQueue> outbox)
    : id_(id),
      route_(std::move(route)),
      tuning_(tuning),
      board_(board),
      bell_(board ? &board->bell(bell) : &own_bell_),
      device_(std::move(device)),
      outbox_(std::move(outbox)) {
  const Layer* last = nullptr;
  for (Layer& layer : route_.layers) {
    if (layer.planes.empty() || layer.planes.size() > kMaxParts ||
        (board && layer.level >= board->num_layers())) {
      throw std::invalid_argument("the route does not fit the board");
    }
    for (const Plane& plane : layer.planes)
      layer.row_bytes += route_.shapes.at(plane.shape).row_bytes();
    layer.like_last =
        last && last->group == layer.group &&
        std::equal(layer.planes.begin(), layer.planes.end(), last->planes.begin(),
                   last->planes.end(), [](auto a, auto b) { return a.shape == b.shape; });
    last = &layer;
  }
}

void Channel::add_lane(std::unique_ptr<Lane> owned) {
  std::lock_guard lock(lanes_mutex_);
  if (stopping()) return;
  Lane* lane = lanes_.emplace_back(std::move(owned)).get();
  several_lanes_ = lanes_.size() > 1;
  threads_.emplace_back([this, lane] {
    pthread_setname_np(pthread_self(), "kvxfer-lane");
    try {
      Device::Scope scope(device_.get());
      Mover mover(device_.get());
      lane->run(*this, mover);
    } catch (const std::exception& error) {
      if (stopping()) return;
      const auto* known = dynamic_cast<const LaneError*>(&error);
      ++lane->counters.errors;
      outbox_->post(known ? known->report : kFailed, id_, 0, error.what());
    }
  });
}

void Channel::stop() {
  std::lock_guard lock(lanes_mutex_);
  if (stopping_.exchange(true)) return;
  for (auto& lane : lanes_) lane->interrupt();
  bell_->ring_all();
  for (std::thread& thread : threads_) thread.join();
}

std::shared_ptr<Job> Channel::start(u64 ticket, const std::vector<u32>& totals, u32 slot,
                                    u64 generation, int only) {
  auto job = std::make_shared<Job>();
  job->ticket = ticket;
  job->slot = board_ ? &board_->slot(slot) : nullptr;
  job->generation = generation;
  for (u32 total : totals) {
    Table& table = job->tables.emplace_back();
    table.total = total;
    table.segments.reset(new Segment[total]);
    table.fragments_before.reset(new u64[total + 1]);
    table.fragments_before[0] = 0;
  }
  job->layers.resize(route_.layers.size());
  for (u32 i = 0; i < route_.layers.size(); ++i) {
    const u32 total = totals.at(route_.layers[i].group);
    job->layers[i].wanted = total && (only < 0 || u32(only) == i);
    job->remaining += job->layers[i].wanted ? total : 0;
  }
  if (device_ && board_ && !tuning_.sending) bell_->ring();  // it wakes while the job is planned
  std::lock_guard lock(mutex_);
  if (!job->remaining || by_ticket_.count(ticket))
    throw std::invalid_argument("an empty or known job");
  by_ticket_[ticket] = jobs_.insert(jobs_.end(), job);
  busy_ = true;
  return job;
}

void Channel::append(Job& job, u32 group, const Segment* segments, u32 count) {
  Table& table = job.tables.at(group);
  if (count > table.total - table.known) throw std::invalid_argument("more segments than planned");
  if (!count) return;
  const Layer& layer = *std::find_if(route_.layers.begin(), route_.layers.end(),
                                     [&](const Layer& each) { return each.group == group; });
  std::copy_n(segments, count, &table.segments[table.known]);
  u64* const fragments = &table.fragments_before[table.known];
  std::fill_n(fragments + 1, count, 0);
  for (const Plane& plane : layer.planes) {
    count_fragments(route_.shapes[plane.shape], segments, count, tuning_.view, fragments + 1);
  }
  std::partial_sum(fragments, fragments + count + 1, fragments);
  const u64 bytes = (segments[count - 1].position + segments[count - 1].rows) * layer.row_bytes;
  {
    std::lock_guard lock(mutex_);
    table.known += count;
    table.packed = bytes / fragments[count] < tuning_.pack_below;
    job.exhausted = false;
  }
  const bool small = job.tables.size() == 1 && bytes * route_.layers.size() <= tuning_.inline_bytes;
  if (board_ && !(small && copy_inline(job))) bell_->ring();
}

// Waking a lane would take longer than the copy. Returns true if nothing is left for the lanes.
bool Channel::copy_inline(Job& job) {
  Mover mover(nullptr);
  for (Piece piece;; finish(piece, *lanes_.at(0), mover)) {
    std::unique_lock lock(mutex_);
    const auto found = by_ticket_.find(job.ticket);
    if (found == by_ticket_.end() || stopping()) return true;
    if (!find_piece(*found->second, piece)) return false;
    lock.unlock();
    mover.copy(piece, kDirect);
  }
}

bool Channel::cancel(u64 ticket) {
  std::lock_guard lock(mutex_);
  const auto found = by_ticket_.find(ticket);
  if (found == by_ticket_.end()) return false;
  Job& job = **found->second;
  job.cancelled = true;
  if (job.in_flight) return false;
  jobs_.erase(found->second);
  by_ticket_.erase(found);
  busy_ = !jobs_.empty();
  return true;
}

u32 Channel::available(const Job& job, u32 index) const {
  const Layer& layer = route_.layers[index];
  const Table& table = job.tables[layer.group];
  if (!job.layers[index].wanted || !table.known) return 0;
  const u32 level = job.slot->levels()[layer.level].load();
  const Segment* const first = table.segments.get();
  if (first[table.known - 1].end <= level) return table.known;
  if (first[0].end > level) return 0;
  return std::partition_point(first, first + table.known,
                              [&](const Segment& segment) { return segment.end <= level; }) -
         first;
}

bool Channel::find_piece(const std::shared_ptr<Job>& job, Piece& piece) {
  const u32 announcements = job->slot->announcements.load();
  if (job->cancelled || (job->exhausted && job->announcements == announcements)) return false;
  job->announcements = announcements;
  job->exhausted = true;
  const u32 count = route_.layers.size();
  for (u32 i = 0; tuning_.copy_at_end && i < count; ++i) {
    if (job->layers[i].wanted && available(*job, i) < job->tables[route_.layers[i].group].total)
      return false;
  }
  for (u32 first = 0; first < count; ++first) {
    const Table& table = job->tables[route_.layers[first].group];
    const u32 begin = job->layers[first].taken;
    const u32 ready = begin == table.total ? 0 : available(*job, first);
    if (begin >= ready) continue;

    const u64 limit = table.packed ? tuning_.packed_bytes : tuning_.direct_bytes;
    const Segment* const segments = table.segments.get();
    const auto bytes_to = [&](const Segment& last) -> u64 {
      return (last.position + last.rows - segments[begin].position) *
             route_.layers[first].row_bytes;
    };
    u32 end = ready;
    if (const u64 all = bytes_to(segments[ready - 1]); all > limit) {
      // Equal shares, so that no sliver is left over.
      const u64 share = std::min(limit, all / (all / limit + 1) + bytes_to(segments[begin]));
      end = std::partition_point(segments + begin + 1, segments + ready,
                                 [&](const Segment& last) { return bytes_to(last) <= share; }) -
            segments;
    }
    const u64 bytes = bytes_to(segments[end - 1]);
    u32 last = first + 1;
    while (end == ready && last < count && route_.layers[last].like_last &&
           (last - first + 1) * bytes <= limit && job->layers[last].taken == begin &&
           available(*job, last) >= end) {
      ++last;
    }
    for (u32 i = first; i < last; ++i) job->layers[i].taken = end;
    job->exhausted = false;
    piece = hand_out(
        job, {job->ticket, first, last - first, begin, end - begin, (last - first) * bytes});
    return true;
  }
  return false;
}

std::optional<Piece> Channel::take(bool in_turns) {
  std::unique_lock lock(mutex_);
  Piece piece;
  for (auto place = jobs_.begin(); place != jobs_.end(); ++place) {
    const std::shared_ptr<Job>& job = *place;
    if (!find_piece(job, piece)) continue;
    if (in_turns) jobs_.splice(jobs_.end(), jobs_, place);
    const u64 segments = u64(piece.frame.layers) * piece.frame.segments;
    const bool more = jobs_.size() > 1 || job->remaining > segments;
    lock.unlock();
    if (more && several_lanes_) bell_->ring();  // a ring wakes one lane, which wakes the next
    return piece;
  }
  return std::nullopt;
}

std::optional<Piece> Channel::wait() {
  for (i64 spin_ns = tuning_.spin_ns;;) {
    const u32 seen = bell_->count();
    if (stopping()) return std::nullopt;
    if (auto piece = take()) return piece;
    bell_->wait(seen, spin_ns, (busy_ ? 100 : 1000) * kMillisecond);
    spin_ns = bell_->count() == seen ? 0 : tuning_.spin_ns;
  }
}

std::optional<Piece> Channel::claim(const Frame& frame) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw LaneError(kViolated, std::string("the peer sent a frame ") + what);
  };
  require(frame.bytes <= std::max(tuning_.direct_bytes, tuning_.packed_bytes), "that is too long");
  std::lock_guard lock(mutex_);
  const auto found = by_ticket_.find(frame.ticket);
  if (found == by_ticket_.end() || (*found->second)->cancelled) return std::nullopt;
  const std::shared_ptr<Job>& job = *found->second;

  const u64 last = u64(frame.first_layer) + frame.layers,
            end = u64(frame.first_segment) + frame.segments;
  require(frame.layers && last <= route_.layers.size(), "for layers that we do not share");
  const Layer& layer = route_.layers[frame.first_layer];
  const Table& table = job->tables[layer.group];
  require(frame.segments && end <= table.known, "beyond the granted blocks");
  const Segment& tail = table.segments[end - 1];
  const u64 rows = tail.position + tail.rows - table.segments[frame.first_segment].position;
  require(frame.bytes == rows * layer.row_bytes * frame.layers, "of the wrong length");
  for (u32 i = frame.first_layer; i < last; ++i) {
    Progress& progress = job->layers[i];
    require(progress.wanted && (i == frame.first_layer || route_.layers[i].like_last),
            "for layers that were not granted together");
    // Lanes overtake each other, so ranges ahead of `taken` wait in `early`.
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

Piece Channel::hand_out(const std::shared_ptr<Job>& job, Frame frame) {
  const i64 now = now_ns();
  if (!job->in_flight++) job->active_since_ns = now;
  for (u32 i = 0; i < frame.layers; ++i) {
    i64& started = job->layers[frame.first_layer + i].started_ns;
    if (!started) started = now;
  }
  const Table& table = job->tables[route_.layers[frame.first_layer].group];
  const u64* const fragments = &table.fragments_before[frame.first_segment];
  return {job,
          &route_,
          frame,
          &table.segments[frame.first_segment],
          (fragments[frame.segments] - fragments[0]) * frame.layers,
          table.packed};
}

void Channel::finish(Piece& piece, Lane& lane, Mover& mover) {
  std::vector<u64> sums;
  if (tuning_.checksum && !piece.cancelled())
    sums = mover.checksum(piece, tuning_.sending ? kPack : kUnpack);
  lane.counters.bytes += piece.frame.bytes;
  (piece.packed ? lane.counters.packed_fragments : lane.counters.direct_fragments) +=
      piece.fragments;
  const i64 now = now_ns();
  Job& job = *piece.job;
  std::unique_lock lock(mutex_);
  for (u32 i = 0; i < piece.frame.layers; ++i) {
    Progress& progress = job.layers[piece.frame.first_layer + i];
    progress.ended_ns = now;
    if (!sums.empty()) progress.checksum += sums[i];
  }
  job.bytes += piece.frame.bytes;
  job.remaining -= u64(piece.frame.layers) * piece.frame.segments;
  release(job, lock);
}

void Channel::abandon(Piece& piece) {
  std::unique_lock lock(mutex_);
  release(*piece.job, lock);
}

void Channel::release(Job& job, std::unique_lock<std::mutex>& lock) {
  if (--job.in_flight) return;
  job.wire_ns += now_ns() - job.active_since_ns;
  const bool revoked = job.slot && job.slot->generation.load() != job.generation;
  if (job.remaining && !job.cancelled && !revoked) return;
  const EventKind report = job.cancelled ? kStopped : revoked ? kRevoked : kMoved;
  const auto found = by_ticket_.find(job.ticket);
  jobs_.erase(found->second);  // the piece keeps the job alive
  by_ticket_.erase(found);
  busy_ = !jobs_.empty();
  lock.unlock();
  outbox_->post(report, id_, job.ticket);
}

}  // namespace kvxfer
