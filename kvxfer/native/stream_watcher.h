// Runs actions once a CUDA stream has reached the point where they were asked for.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "device.h"
#include "event_queue.h"

namespace kvxfer {

class StreamWatcher {
 public:
  // Returns false to be tried again later.
  using Action = std::function<bool()>;

  // Without a device there is no stream to wait for, and no thread.
  StreamWatcher(std::shared_ptr<Device> device, std::shared_ptr<EventQueue> events);
  ~StreamWatcher() { stop(); }

  // Whether all work queued on the stream so far is complete. An event costs a visit to the GPU
  // even then, and so a context switch when two processes share it; asking does not.
  bool idle(u64 stream);
  void after(u64 stream, Action action);
  // Returns true if the stream is idle; otherwise reports kPassed with the token when it is.
  bool mark(u64 stream, u64 token);
  void stop();

 private:
  struct Entry {
    u64 stream;
    Handle event;
    Action action;
  };

  void run();

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<EventQueue> events_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::list<Entry> arrivals_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace kvxfer
