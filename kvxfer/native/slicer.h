// Cuts a channel's jobs into slices, and checks those that the peer has cut.
#pragma once

#include <optional>

#include "job.h"
#include "tuning.h"

namespace kvxfer {

// It has no state but the jobs', whose lock the caller holds for all but `make_job` and `prepare`.
class Slicer {
 public:
  struct Addition {
    bool packed;    // the table is now too finely split to move without packing, or narrows
    u64 job_bytes;  // of the segments so far, if every layer has this overlap
  };

  // With `both_sides`, the layers' planes have the peer's addresses too. With `copy_at_end`, a job
  // has no slice until all of it is published.
  Slicer(std::vector<Layer> layers, bool both_sides, Tuning tuning, bool sending, bool copy_at_end);

  const std::vector<Layer>& layers() const { return layers_; }
  const Tuning& tuning() const { return tuning_; }
  bool sending() const { return sending_; }

  std::shared_ptr<Job> make_job(const std::vector<u32>& totals, int only_layer) const;
  // Puts segments behind those that are `known`, where no worker reads yet. Their positions start
  // at 0.
  Addition prepare(Job& job, u32 overlap, const Segment* segments, u32 count) const;

  bool has_slice(const Job& job) const { return !job.undelivered.empty() || first_ready(job); }
  // Marks it as taken. `packed`: it will be, however large its fragments are.
  std::optional<Frame> cut(Job& job, bool packed) const;
  void put_back(Job& job, const Frame& frame) const;  // it is cut anew, before the rest

  // These throw kViolated. `accept` marks the frame as taken.
  void check_length(const Frame& frame) const;
  void accept(Job& job, const Frame& frame) const;

  Slice slice(Job& job, const Frame& frame) const;

 private:
  std::optional<Range> first_ready(const Job& job) const;
  u64 limit(const Job& job, u32 layer, bool packed) const;
  Frame first_part(const Job& job, Range range, u64 limit) const;
  u32 available(const Job& job, u32 layer) const;

  std::vector<Layer> layers_;
  Tuning tuning_;
  bool both_sides_, sending_, copy_at_end_;
};

}  // namespace kvxfer
