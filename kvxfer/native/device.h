// One GPU, through a driver that is loaded at run time so that the extension needs no CUDA.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "strided_copy.h"

namespace kvxfer {

using Handle = void*;  // a CUcontext, CUfunction, CUstream or CUevent

// What one thread needs to run our kernels.
struct Workspace {
  Handle stream;
  u64* device_sums;
  u64* host_sums;
};

// Copies between pinned memory and the GPU, in the arrays that the driver takes.
struct Batch {
  std::vector<u64> dsts, srcs;
  std::vector<size_t> sizes;
};

// Freeing CUDA memory waits for the whole device, an engine's work included. So buffers, streams
// and events go back to free lists here, and to the driver only when the Device goes.
class Device {
 public:
  // Makes the context current, and keeps this thread from breaking another's graph capture.
  class Scope {
   public:
    explicit Scope(const Device* device);  // does nothing for null
    ~Scope();
    Scope(const Scope&) = delete;

   private:
    const Device* device_;
    int capture_mode_;
  };

  Device(u64 context, u64 move, u64 narrow, u64 checksum, bool needs_flush);
  ~Device();

  // All of these need a Scope.
  Workspace take_workspace();
  void* allocate(size_t bytes);  // device memory, for as long as the Device lives
  void* take_pinned(size_t bytes);
  void prepare_pinned(size_t bytes, u32 count);  // until so many of that size exist
  Handle record(Handle stream);
  bool reached(Handle event);
  void wait(Handle event);
  bool idle(Handle stream);  // throws std::invalid_argument if the stream is being captured
  void synchronize(Handle stream);
  void move(const Launch& launch, u32 layers, Handle stream);
  // By the copy engines. `copy_batch` returns false, and copies nothing, if the driver cannot.
  void copy(u64 dst, u64 src, size_t bytes, Handle stream);
  bool copy_batch(Batch& batch, Handle stream);
  void checksum(Launch& launch, u32 layers, const Workspace& workspace);  // into host_sums
  void flush_rdma_writes();  // makes what a NIC wrote visible to kernels

  // These need none, and never throw.
  void give_back(Workspace workspace);
  void give_back(void* pinned, size_t bytes);
  void give_back_event(Handle event);
  void settle(Handle stream);  // as `synchronize`, for one that may have failed

 private:
  void* pin(size_t bytes);
  void run(Handle kernel, const Launch& launch, u32 layers, Handle stream);

  const Handle context_, move_, narrow_, checksum_;
  const bool needs_flush_;
  std::atomic<bool> can_batch_;
  std::mutex mutex_;
  std::vector<Workspace> workspaces_;
  std::vector<Handle> events_;
  std::vector<void*> allocations_;
  struct Pinned {
    u32 count = 0;
    std::vector<void*> free;  // last in, first out, as that one may still be in the CPU's cache
  };
  std::map<size_t, Pinned> pinned_;  // by size
};

// The end of a copy that has been started. Letting go of it waits for the copy too.
class Completion {
 public:
  Completion() = default;  // of a copy that has ended
  Completion(Device& device, Handle stream) : event_(device.record(stream), {&device}) {}

  // Both need a Device::Scope.
  bool reached();
  void wait();

 private:
  struct Release {
    Device* device;
    void operator()(Handle event) const;
  };
  void give_back();

  std::unique_ptr<void, Release> event_{nullptr, Release{nullptr}};
};

// Host memory for staging: pinned if there is a device.
class Buffer {
 public:
  Buffer(std::shared_ptr<Device> device, size_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  const std::shared_ptr<Device> device_;
  const size_t size_;
  char* data_;
};

}  // namespace kvxfer
