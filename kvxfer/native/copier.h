// Copies and checksums slices where the pool lives: on the host, or on its GPU.
#pragma once

#include "device.h"
#include "job.h"
#include "tuning.h"

namespace kvxfer {

// One thread at a time uses it, and must hold a Device::Scope.
//
// A kernel that waits on PCIe keeps its SMs from the engine. So between a GPU pool and pinned
// memory, the copy engines move the bytes, and a kernel only gathers small fragments on the device.
class Copier {
 public:
  explicit Copier(Device* device, StagingTuning staging = {});
  ~Copier();
  Copier(const Copier&) = delete;

  Device* device() const { return device_; }

  // `dense` is the packed side's buffer. On a GPU, `start` returns before the copy is done.
  Completion start(const Slice& slice, Mode mode, char* dense = nullptr);
  void copy(const Slice& slice, Mode mode, char* dense = nullptr);
  // As `copy`, with a packed side that is in the same kind of memory as the pool.
  void copy_nearby(const Slice& slice, Mode mode, u64 dense);
  // After an exception: waits for whatever has been started. It needs no Scope.
  void settle();
  // One sum for each layer of the slice: of the source for kPack, of the destination for kUnpack.
  // Numbers that are narrowed count as what they become.
  std::vector<u64> checksum(const Slice& slice, Mode side);
  // The `bytes` at each address, one after another, read as a transfer would read them.
  std::vector<char> gather(const std::vector<u64>& addresses, u32 bytes);

 private:
  void enqueue(const Slice& slice, Mode mode, u64 dense);
  bool copy_fragments(const Slice& slice, Mode mode, u64 dense);
  void launch(const Slice& slice, Mode mode, u64 dense);
  template <typename Run>
  void for_each_launch(const Slice& slice, Mode mode, u64 dense, Run&& run);

  Device* const device_;
  const StagingTuning staging_;
  Workspace workspace_{};
  u64 scratch_ = 0;
  Batch batch_;
  std::vector<u64> bases_;
};

}  // namespace kvxfer
