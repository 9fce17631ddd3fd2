// One GPU, through a driver that is loaded at run time so that the extension needs no CUDA.
#pragma once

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

  Device(u64 context, u64 move, u64 checksum, bool needs_flush);
  ~Device();

  // All of these need a Scope.
  Workspace take_workspace();
  void give_back(Workspace workspace);
  void* take_pinned(size_t bytes);
  void give_back(void* pinned, size_t bytes);
  Handle record(Handle stream);
  bool reached(Handle event);
  void give_back_event(Handle event);
  bool idle(Handle stream);  // throws std::invalid_argument if the stream is being captured
  void synchronize(Handle stream);
  void move(const Launch& launch, u32 layers, Handle stream);
  void checksum(Launch& launch, u32 layers, const Workspace& workspace);  // into host_sums
  void flush_rdma_writes();  // makes what a NIC wrote visible to kernels

 private:
  void run(Handle kernel, const Launch& launch, u32 layers, Handle stream);

  const Handle context_, move_, checksum_;
  const bool needs_flush_;
  std::mutex mutex_;
  std::vector<Workspace> workspaces_;
  std::vector<Handle> events_;
  std::multimap<size_t, void*> pinned_;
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
