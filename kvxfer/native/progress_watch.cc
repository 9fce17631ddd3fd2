#include "progress_watch.h"

#include <algorithm>

#include "channel.h"

namespace kvxfer {

constexpr u32 kUncounted = kGroups;  // the group of the jobs that every look must read

ProgressWatch::ProgressWatch(std::shared_ptr<WorkerPool> pool, const ProgressTable& table,
                             u32 doorbell, i64 spin_ns)
    : pool_(std::move(pool)),
      table_(table.shared_from_this()),
      mapping_(table.mapping()),
      doorbell_(table.doorbell(doorbell)) {
  if (!mapping_) throw std::invalid_argument("the progress table is closed");
  sleeper_ = std::make_unique<Sleeper>(*pool_, doorbell_, spin_ns, [this] { return look(), true; });
}

std::vector<ProgressWatch::Group>::iterator ProgressWatch::find(u32 number) {
  return std::partition_point(groups_.begin(), groups_.end(),
                              [&](const Group& group) { return group.number < number; });
}

void ProgressWatch::add(Job& job, u32 slot) {
  job.slot = &table_->slot(slot);
  const bool counted = table_->changes() && job.slot->counted == u32(job.generation);
  job.group = counted ? ProgressTable::group_of(slot) : kUncounted;
  auto group = find(job.group);
  if (group == groups_.end() || group->number != job.group) {
    const u32 changes = counted ? table_->changes()[job.group].load() : 0;
    group = groups_.insert(group, {job.group, changes, {}});
  }
  job.publications = job.slot->publications.load();
  group->jobs.push_back(&job);
}

void ProgressWatch::remove(Job& job) {
  const auto group = find(job.group);
  group->jobs.erase(std::find(group->jobs.begin(), group->jobs.end(), &job));
  if (group->jobs.empty()) groups_.erase(group);
}

void ProgressWatch::look() {
  for (Group& group : groups_) {
    if (group.number != kUncounted) {
      const u32 now = table_->changes()[group.number].load();
      if (std::exchange(group.changes, now) == now) continue;
    }
    slots_read_ += group.jobs.size();
    for (Job* job : group.jobs) {
      const u32 now = job->slot->publications.load();
      if (std::exchange(job->publications, now) != now) job->channel->refresh(*job);
    }
  }
}

}  // namespace kvxfer
