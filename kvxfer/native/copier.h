// Copies and checksums slices where the pool lives: on the host, or by kernels on its GPU.
#pragma once

#include "device.h"
#include "job.h"

namespace kvxfer {

// Belongs to one thread, which must hold a Device::Scope.
class Copier {
 public:
  explicit Copier(Device* device);
  ~Copier();
  Copier(const Copier&) = delete;

  Device* device() const { return device_; }
  Handle stream() const { return workspace_.stream; }

  // `dense` is the packed side's buffer. On a GPU, `start` returns before the copy is done.
  void start(const Slice& slice, Mode mode, char* dense = nullptr);
  void copy(const Slice& slice, Mode mode, char* dense = nullptr);
  // One sum for each layer of the slice: of the source for kPack, of the destination for kUnpack.
  std::vector<u64> checksum(const Slice& slice, Mode side);
  // The `bytes` at each address, one after another, read as a transfer would read them.
  std::vector<char> gather(const std::vector<u64>& addresses, u32 bytes);

 private:
  template <typename Run>
  void for_each_launch(const Slice& slice, Mode mode, u64 dense, Run&& run);

  Device* const device_;
  Workspace workspace_{};
  std::vector<u64> bases_;
};

}  // namespace kvxfer
