#include "channel.h"

#include <algorithm>
#include <climits>

namespace kvxfer {

using Lock = WorkerPool::Lock;

Channel::Channel(u64 id, Slicer slicer, bool checksum, std::shared_ptr<WorkerPool> pool,
                 std::shared_ptr<ProgressWatch> watch)
    : id_(id),
      slicer_(std::move(slicer)),
      checksum_(checksum),
      pool_(std::move(pool)),
      watch_(std::move(watch)),
      queue_(pool_->tuning().patience) {
  for (const Layer& layer : slicer_.layers()) {
    if (watch_ && layer.watermark >= watch_->table().num_layers()) {
      throw std::invalid_argument("the layout map does not fit the progress table");
    }
  }
}

void Channel::add(std::unique_ptr<Path> path) {
  Lock lock(pool_->mutex);
  if (stopping_) return;
  PathState& state = *paths_.emplace_back(std::make_unique<PathState>());
  state.channel = this, state.number = counted_.size(), state.path = std::move(path);
  counted_.emplace_back();
  pool_->add(state);
  pool_->wake(lock);
}

Channel::Paths::iterator Channel::find(u32 number) {
  const auto found = std::find_if(paths_.begin(), paths_.end(),
                                  [&](const auto& each) { return each->number == number; });
  if (found == paths_.end()) throw std::invalid_argument("the channel has no such path");
  return found;
}

u64 Channel::retire(u32 number) {
  Lock lock(pool_->mutex);
  PathState& state = **find(number);
  pool_->remove(state, lock);
  const u64 taken = state.path->taken();
  pool_->wake(lock);  // another path may be the one that holds the fewest now
  return taken;
}

void Channel::remove(u32 number, u64 taken) {
  Lock lock(pool_->mutex);
  Path& path = *(*find(number))->path;
  lock.unlock();
  {
    Device::Scope scope(device().get());
    Copier copier(device().get());
    path.hand_back(*this, copier, taken);
  }
  counters();
  lock.lock();
  const auto found = find(number);
  const auto removed = std::move(*found);  // freed once the lock is, as it may hold jobs
  paths_.erase(found);
  pool_->wake(lock);
}

void Channel::stop() {
  Lock lock(pool_->mutex);
  if (std::exchange(stopping_, true)) return;
  pool_->remove(*this, paths_, lock);
  while (!jobs_.empty()) forget(*jobs_.begin()->second);
  lock.unlock();
  for (const auto& each : paths_) {
    each->sleeper.reset();
    each->path->stop();
  }
}

void Channel::free_paths() {
  counters();
  paths_.clear();
}

std::vector<Counters> Channel::counters() {
  Lock lock(pool_->mutex);
  for (const auto& each : paths_) {
    const auto& c = each->path->counters;
    counted_[each->number] = {c.nbytes, c.direct, c.packed, c.writes, c.errors};
  }
  return counted_;
}

std::shared_ptr<Job> Channel::start(u64 epoch, const std::vector<u32>& totals, u32 slot,
                                    u64 generation, int layer, i64 priority,
                                    decltype(Job::on_end) on_end) {
  const auto job = slicer_.make_job(totals, layer);
  job->channel = this, job->epoch = epoch, job->generation = generation, job->priority = priority;
  job->on_end = std::move(on_end);
  Lock lock(pool_->mutex);
  if (!job->remaining || jobs_.count(epoch)) throw std::invalid_argument("an empty or known job");
  if (stopping_) return job;
  jobs_[epoch] = job;
  try {
    if (watch_) watch_->add(*job, slot);
  } catch (...) {
    jobs_.erase(epoch);
    throw;
  }
  job->live = true;
  lock.unlock();
  if (device() && watch_ && !sending()) watch_->ring();  // it wakes while the job is planned
  return job;
}

void Channel::append(u64 epoch, u32 overlap, const Segment* segments, u32 count, bool may_copy) {
  Lock lock(pool_->mutex);
  const auto found = jobs_.find(epoch);
  if (!count || found == jobs_.end()) return;
  const std::shared_ptr<Job> held = found->second;
  Job& job = *held;
  lock.unlock();
  const Slicer::Addition added = slicer_.prepare(job, overlap, segments, count);
  lock.lock();
  Table& table = job.tables[overlap];
  table.known += count, table.packed = added.packed;
  if (!watch_ || !job.live) return;
  const bool small = job.tables.size() == 1 && added.job_bytes <= tuning().inline_bytes;
  if (small && may_copy) copy_inline(job, lock);
  refresh(job);
  if (!job.queued) return;
  lock.unlock();
  watch_->ring();
}

// Waking a worker would take longer than the copy.
void Channel::copy_inline(Job& job, Lock& lock) {
  Copier copier(nullptr);
  while (auto slice = take(job)) {
    Path& path = *paths_.at(0)->path;
    lock.unlock();
    copier.copy(*slice, kDirect);
    finish(*slice, path, copier);
    lock.lock();
  }
}

std::shared_ptr<Job> Channel::cancel(u64 epoch) {
  Lock lock(pool_->mutex);
  const auto found = jobs_.find(epoch);
  if (found == jobs_.end()) return nullptr;
  const std::shared_ptr<Job> job = found->second;
  job->cancelled = true;
  if (!job->in_flight) return forget(*job), job;
  queue_.remove(*job);
  for (const auto& path : paths_) {  // a frozen peer would never signal them
    if (path->running || path->wish.held) pool_->make_due(*path);
  }
  pool_->wake(lock);
  return nullptr;
}

void Channel::forget(Job& job) {
  job.live = false;
  queue_.remove(job);
  if (watch_) watch_->remove(job);
  jobs_.erase(u64(job.epoch));  // which may free it
}

void Channel::refresh(Job& job) {
  if (job.queued || !job.live || job.cancelled || !slicer_.has_slice(job)) return;
  queue_.add(job);
  pool_->notice(*this);
}

u32 Channel::demand() const {
  return std::count_if(paths_.begin(), paths_.end(), [&](const auto& path) {
    return !path->running && !path->failed && (path->due || (path->wish.hungry && !queue_.empty()));
  });
}

// The paths take turns, and a slice goes to one of those that hold the fewest.
PathState& Channel::next_turn(std::optional<Slice>& slice) {
  u32 fewest = UINT_MAX;
  for (const auto& path : paths_) {
    if (!path->running && !path->failed && path->wish.hungry)
      fewest = std::min(fewest, path->wish.held);
  }
  for (;;) {
    PathState& path = *paths_[last_path_ = (last_path_ + 1) % paths_.size()];
    const bool fed = path.wish.hungry && path.wish.held == fewest && !queue_.empty();
    if (path.running || path.failed || !(fed || path.due)) continue;
    if (fed) slice = take(queue_.pop(), path.path->packs_all());
    return path;
  }
}

std::optional<Slice> Channel::take(Job& job, bool packed) {
  queue_.remove(job);
  const auto frame = job.live && !job.cancelled ? slicer_.cut(job, packed) : std::nullopt;
  if (!frame) return std::nullopt;
  job.untaken -= u64(frame->layers) * frame->segments;
  if (job.untaken) refresh(job);
  Slice slice = hand_out(job, *frame);
  slice.packed |= packed;
  return slice;
}

std::optional<Slice> Channel::claim(const Frame& frame) {
  slicer_.check_length(frame);
  Lock lock(pool_->mutex);
  const auto found = jobs_.find(frame.epoch);
  if (found == jobs_.end() || found->second->cancelled) return std::nullopt;
  slicer_.accept(*found->second, frame);
  return hand_out(*found->second, frame);
}

Slice Channel::hand_out(Job& job, const Frame& frame) {
  const i64 now = now_ns();
  if (!job.in_flight++) job.active_since_ns = now;
  for (u32 i = 0; i < frame.layers; ++i) {
    i64& started = job.layers[frame.first_layer + i].started_ns;
    if (!started) started = now;
  }
  share.served += frame.bytes;
  last_priority_ = job.priority;
  return slicer_.slice(job, frame);
}

void Channel::finish(Slice& slice, Path& path, Copier& copier) {
  std::vector<u64> sums;
  if (checksum_ && !slice.cancelled()) sums = copier.checksum(slice, sending() ? kPack : kUnpack);
  path.counters.nbytes += slice.frame.bytes;
  (slice.packed ? path.counters.packed : path.counters.direct) += slice.fragments;
  const i64 now = now_ns();
  Job& job = *slice.job;
  Lock lock(pool_->mutex);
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
  Lock lock(pool_->mutex);
  release(*slice.job, lock);
}

void Channel::put_back(Slice& slice) {
  Job& job = *slice.job;
  Lock lock(pool_->mutex);
  queue_.remove(job);
  slicer_.put_back(job, slice.frame);
  job.untaken += u64(slice.frame.layers) * slice.frame.segments;
  refresh(job);
  release(job, lock);
}

void Channel::release(Job& job, Lock& lock) {
  if (--job.in_flight || !job.live) return;
  job.wire_ns += now_ns() - job.active_since_ns;
  const bool revoked = job.slot && job.slot->generation.load() != job.generation;
  if (job.remaining && !job.cancelled && !revoked) return;
  const bool moved = !job.cancelled && !revoked;
  forget(job);  // the slice keeps it alive
  lock.unlock();
  job.on_end(job, moved);
}

}  // namespace kvxfer
