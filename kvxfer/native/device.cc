#include "device.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <stdexcept>
#include <string>

namespace kvxfer {
namespace {

constexpr int kNotReady = 600, kNotSupported = 801;
constexpr int kRelaxedCapture = 2, kNonBlocking = 1, kNoTiming = 2;
constexpr size_t kPreparedWorkspaces = 24;  // for eight workers, and eight peers on one host
constexpr int kPortableAndMapped = 3, kFlushToOwner = 100;

// CUmemcpyAttributes: the source is read in stream order, and the copy prefers to overlap compute.
struct CopyAttributes {
  int source_order = 1, location_hints[4] = {};
  unsigned flags = 1;
};

void* find_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

void* symbol(const char* name) {
  void* const found = find_symbol(name);
  if (!found) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return found;
}

// Calls a driver function, whose parameters must have exactly the arguments' types.
#define TRY_CU(name, ...)                                                   \
  [](auto... args) {                                                        \
    static void* const function = symbol(#name);                            \
    return reinterpret_cast<int (*)(decltype(args)...)>(function)(args...); \
  }(__VA_ARGS__)
#define CU(name, ...) check(TRY_CU(name, __VA_ARGS__), #name)

// Returns false for "not ready".
bool check(int result, const char* call) {
  if (result == 0 || result == kNotReady) return result == 0;
  const char* name = "an unknown error";
  TRY_CU(cuGetErrorName, result, &name);
  throw std::runtime_error(std::string(call) + " failed with " + (name ? name : "an error"));
}

}  // namespace

Device::Scope::Scope(const Device* device) : device_(device), capture_mode_(kRelaxedCapture) {
  if (!device_) return;
  CU(cuCtxPushCurrent_v2, device_->context_);
  TRY_CU(cuThreadExchangeStreamCaptureMode, &capture_mode_);
}

Device::Scope::~Scope() {
  if (!device_) return;
  Handle popped;
  TRY_CU(cuThreadExchangeStreamCaptureMode, &capture_mode_);
  TRY_CU(cuCtxPopCurrent_v2, &popped);
}

Device::Device(u64 context, u64 move, u64 narrow, u64 checksum, bool needs_flush)
    : context_(Handle(context)),
      move_(Handle(move)),
      narrow_(Handle(narrow)),
      checksum_(Handle(checksum)),
      needs_flush_(needs_flush),
      can_batch_(find_symbol("cuMemcpyBatchAsync")) {
  Scope scope(this);
  // Made now, as the engine may fill the GPU before peers come.
  std::vector<Workspace> prepared(kPreparedWorkspaces);
  for (Workspace& workspace : prepared) workspace = take_workspace();
  workspaces_ = std::move(prepared);
}

Device::~Device() {
  try {
    Scope scope(this);
    for (const Workspace& workspace : workspaces_) {
      TRY_CU(cuStreamDestroy_v2, workspace.stream);
      TRY_CU(cuMemFree_v2, workspace.device_sums);
      TRY_CU(cuMemFreeHost, workspace.host_sums);
    }
    for (Handle event : events_) TRY_CU(cuEventDestroy_v2, event);
    for (void* memory : allocations_) TRY_CU(cuMemFree_v2, memory);
    for (const auto& [bytes, pinned] : pinned_) {
      for (void* memory : pinned.free) TRY_CU(cuMemFreeHost, memory);
    }
  } catch (const std::runtime_error&) {
    // The driver has shut down, and taken all of it along.
  }
}

Workspace Device::take_workspace() {
  Workspace workspace;
  if (std::lock_guard lock(mutex_); !workspaces_.empty()) {
    workspace = workspaces_.back();
    workspaces_.pop_back();
    return workspace;
  }
  int least, greatest;
  CU(cuCtxGetStreamPriorityRange, &least, &greatest);
  CU(cuStreamCreateWithPriority, &workspace.stream, kNonBlocking, greatest);
  CU(cuMemAlloc_v2, &workspace.device_sums, kLaunchWords * sizeof(u64));
  workspace.host_sums = static_cast<u64*>(take_pinned(kLaunchWords * sizeof(u64)));
  return workspace;
}

void Device::give_back(Workspace workspace) {
  std::lock_guard lock(mutex_);
  workspaces_.push_back(workspace);
}

void* Device::allocate(size_t bytes) {
  void* memory;
  CU(cuMemAlloc_v2, &memory, bytes);
  std::lock_guard lock(mutex_);
  return allocations_.emplace_back(memory);
}

void* Device::pin(size_t bytes) {
  void* memory;
  CU(cuMemHostAlloc, &memory, bytes, kPortableAndMapped);
  std::lock_guard lock(mutex_);
  ++pinned_[bytes].count;
  return memory;
}

void* Device::take_pinned(size_t bytes) {
  std::unique_lock lock(mutex_);
  std::vector<void*>& free = pinned_[bytes].free;
  if (free.empty()) return lock.unlock(), pin(bytes);
  void* const memory = free.back();
  free.pop_back();
  return memory;
}

void Device::prepare_pinned(size_t bytes, u32 count) {
  const auto existing = [&] {
    std::lock_guard lock(mutex_);
    return pinned_[bytes].count;
  };
  while (existing() < count) give_back(pin(bytes), bytes);
}

void Device::give_back(void* pinned, size_t bytes) {
  std::lock_guard lock(mutex_);
  pinned_[bytes].free.push_back(pinned);
}

Handle Device::record(Handle stream) {
  Handle event = nullptr;
  if (std::lock_guard lock(mutex_); !events_.empty()) {
    event = events_.back();
    events_.pop_back();
  }
  if (!event) CU(cuEventCreate, &event, kNoTiming);
  CU(cuEventRecord, event, stream);
  return event;
}

bool Device::reached(Handle event) { return CU(cuEventQuery, event); }

void Device::wait(Handle event) { CU(cuEventSynchronize, event); }

void Device::give_back_event(Handle event) {
  std::lock_guard lock(mutex_);
  events_.push_back(event);
}

bool Device::idle(Handle stream) {
  int capturing = 0;
  CU(cuStreamIsCapturing, stream, &capturing);
  if (capturing) throw std::invalid_argument("the current CUDA stream is capturing a graph");
  return CU(cuStreamQuery, stream);
}

void Device::synchronize(Handle stream) { CU(cuStreamSynchronize, stream); }

void Device::settle(Handle stream) { TRY_CU(cuStreamSynchronize, stream); }

void Device::copy(u64 dst, u64 src, size_t bytes, Handle stream) {
  CU(cuMemcpyAsync, dst, src, bytes, stream);
}

// Drivers from CUDA 13 on keep this form of the call, from 12.8, beside a shorter one.
bool Device::copy_batch(Batch& batch, Handle stream) {
  if (!can_batch_) return false;
  CopyAttributes attributes;
  size_t first = 0, failed;
  const int result =
      TRY_CU(cuMemcpyBatchAsync, batch.dsts.data(), batch.srcs.data(), batch.sizes.data(),
             batch.sizes.size(), &attributes, &first, size_t(1), &failed, stream);
  if (result == kNotSupported) return can_batch_ = false;
  return check(result, "cuMemcpyBatchAsync");
}

void Device::run(Handle kernel, const Launch& launch, u32 layers, Handle stream) {
  const u32 warps = launch.segments * launch.tiles_before[launch.parts];
  const void* arguments[] = {&launch};
  CU(cuLaunchKernel, kernel, (warps + kWarpsPerBlock - 1) / kWarpsPerBlock, layers, 1u,
     32 * kWarpsPerBlock, 1u, 1u, 0u, stream, +arguments, Handle());
}

void Device::move(const Launch& launch, u32 layers, Handle stream) {
  run(launch.narrows() ? narrow_ : move_, launch, layers, stream);
}

void Device::checksum(Launch& launch, u32 layers, const Workspace& workspace) {
  const size_t bytes = layers * sizeof(u64);
  launch.sums = workspace.device_sums;
  CU(cuMemsetD32Async, launch.sums, 0u, bytes / 4, workspace.stream);
  run(checksum_, launch, layers, workspace.stream);
  CU(cuMemcpyDtoHAsync_v2, workspace.host_sums, launch.sums, bytes, workspace.stream);
  synchronize(workspace.stream);
}

void Device::flush_rdma_writes() {
  if (needs_flush_) CU(cuFlushGPUDirectRDMAWrites, 0, kFlushToOwner);
}

bool Completion::reached() {
  if (event_ && event_.get_deleter().device->reached(event_.get())) give_back();
  return !event_;
}

void Completion::wait() {
  if (event_) event_.get_deleter().device->wait(event_.get()), give_back();
}

void Completion::give_back() { event_.get_deleter().device->give_back_event(event_.release()); }

void Completion::Release::operator()(Handle event) const {
  TRY_CU(cuEventSynchronize, event);
  device->give_back_event(event);
}

Buffer::Buffer(std::shared_ptr<Device> device, size_t bytes)
    : device_(std::move(device)), size_(bytes) {
  Device::Scope scope(device_.get());
  void* memory =
      device_ ? device_->take_pinned(bytes)
              : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<char*>(memory);
}

Buffer::~Buffer() {
  if (device_) {
    device_->give_back(data_, size_);
  } else {
    munmap(data_, size_);
  }
}

}  // namespace kvxfer
