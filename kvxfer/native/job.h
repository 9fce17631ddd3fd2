// What one sender moves to one receiver for one transfer, and the slices in which it moves.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "progress_table.h"

namespace kvxfer {

class Channel;

// One part of one layer. An address is 0 on a side that this endpoint cannot reach.
struct Plane {
  u64 src, dst;
  Shape shape;
  float scale = 1;  // divides the numbers, if the shape narrows them
};

struct Layer {
  u32 overlap;
  u32 watermark;  // its index on the sender's progress table
  std::vector<Plane> planes;
  i64 row_bytes = 0;       // over all planes
  bool like_last = false;  // of the same overlap and shapes as the layer before it
};

// An overlap's segments. Those below `known` never change, so workers read them without a lock.
struct Table {
  u32 total = 0, known = 0;
  std::unique_ptr<Segment[]> segments;
  std::unique_ptr<u64[]> fragments_before;  // in one layer, as this endpoint's workers see them
  bool packed = false;                      // too finely split to move without packing
};

struct Progress {
  bool wanted = false;
  u32 taken = 0;  // segments handed to workers, with no gap
  i64 started_ns = 0, ended_ns = 0;
  u64 checksum = 0;
};

// Some segments of one layer.
struct Range {
  u32 layer, begin, end;
};

// All but `cancelled` is guarded by the worker pool's lock.
struct Job : std::enable_shared_from_this<Job> {
  Channel* channel = nullptr;
  bool live = false;  // the channel has it
  u64 epoch = 0;
  i64 priority = 0;
  // Called once it touches the pool no more, with no lock held. It has not `moved` if it was
  // cancelled, or if the sender no longer held the source after the last read.
  std::function<void(Job&, bool moved)> on_end;
  Slot* slot = nullptr;  // null where the peer's frames drive the job
  u64 generation = 0;
  u32 group = 0, publications = 0;  // the slot's, as the progress watch last saw them
  std::vector<Table> tables;
  std::vector<Progress> layers;
  std::map<std::pair<u32, u32>, u32> early;  // (layer, first segment) to end, beyond `taken`
  std::list<Range> undelivered;              // taken once, by a path that has failed
  u64 remaining = 0, untaken = 0;            // segments, over all layers
  u32 in_flight = 0;                         // slices
  std::optional<std::list<Job*>::iterator> queued;
  i64 bytes = 0, wire_ns = 0, active_since_ns = 0;
  std::atomic<bool> cancelled{false};
};

// Names a slice on the wire. Packed, its bytes are in the order layer, part, segment.
struct Frame {
  u64 epoch;
  u32 first_layer, layers, first_segment, segments;
  u64 bytes;
};

// Some segments of some like layers. While a path holds one, the job cannot end.
struct Slice {
  std::shared_ptr<Job> job;
  const Layer* layers;  // from the frame's first on
  Frame frame;
  const Segment* segments;
  u64 fragments;
  bool packed;

  i64 rows() const {
    const Segment& last = segments[frame.segments - 1];
    return last.position + last.rows - segments[0].position;
  }
  bool narrows(Mode mode) const { return layers[0].planes[0].shape.narrows(mode); }
  bool cancelled() const { return job->cancelled.load(std::memory_order_relaxed); }
};

// Calls visit(layer, part, plane, src, dst) for each plane, with the addresses that a strided
// copy's offsets add to. `dense` is where the packed side, if there is one, starts.
template <typename Visit>
void for_each_plane(const Slice& slice, Mode mode, u64 dense, Visit&& visit) {
  const i64 rows = slice.rows();
  for (u32 i = 0; i < slice.frame.layers; ++i) {
    u32 part = 0;
    for (const Plane& plane : slice.layers[i].planes) {
      const Shape& shape = plane.shape;
      const u64 origin = dense - slice.segments[0].position * shape.row_bytes();
      visit(i, part++, plane, mode == kUnpack ? origin : plane.src,
            mode == kPack ? origin : plane.dst);
      dense += rows * shape.row_bytes();
    }
  }
}

// Calls emit(src, dst, bytes) for each fragment of one plane, adjacent ones merged.
template <typename Emit>
void walk_plane(const Slice& slice, Mode mode, const Shape shape, u64 src, u64 dst, Emit&& emit) {
  u64 run_src = 0, run_dst = 0, run_bytes = 0;
  StridedCopy form{};  // but for its offsets, the same for all segments of as many rows
  const auto add = [&](u64 from, u64 to) {
    if (from != run_src + run_bytes * form.wide || to != run_dst + run_bytes) {
      if (run_bytes) emit(run_src, run_dst, run_bytes);
      run_src = from, run_dst = to, run_bytes = 0;
    }
    run_bytes += form.bytes;
  };
  for (u32 s = 0, rows = 0; s < slice.frame.segments; ++s) {
    const Segment& segment = slice.segments[s];
    if (segment.rows != rows) form = make_copy(shape, segment, mode), rows = segment.rows;
    const i64 dense = segment.position * shape.row_bytes();
    const u64 from =
        src + (mode == kUnpack ? dense : shape.src.at(segment.src_block, segment.src_row));
    const u64 to = dst + (mode == kPack ? dense : shape.dst.at(segment.dst_block, segment.dst_row));
    if (form.fragments() == 1) {
      add(from, to);
      continue;
    }
    for (u32 o = 0; o < form.outer.count; ++o) {
      for (u32 m = 0; m < form.middle.count; ++m) {
        for (u32 i = 0; i < form.inner.count; ++i) {
          add(from + o * form.outer.src + m * form.middle.src + i * form.inner.src,
              to + o * form.outer.dst + m * form.middle.dst + i * form.inner.dst);
        }
      }
    }
  }
  emit(run_src, run_dst, run_bytes);
}

// Calls emit(src, dst, bytes) for each fragment of the slice, in the packed order.
template <typename Emit>
void walk(const Slice& slice, Mode mode, u64 dense, Emit&& emit) {
  for_each_plane(slice, mode, dense, [&](u32, u32, const Plane& plane, u64 src, u64 dst) {
    walk_plane(slice, mode, plane.shape, src, dst, emit);
  });
}

}  // namespace kvxfer
