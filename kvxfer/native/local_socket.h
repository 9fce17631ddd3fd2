// One end of the Unix stream socket between a daemon and a program. No call on it ever waits.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "doorbell.h"
#include "forks.h"

namespace kvxfer {

// Any thread may send, and messages leave whole and in order. The descriptor stays Python's.
class LocalSocket : public std::enable_shared_from_this<LocalSocket> {
 public:
  explicit LocalSocket(int fd) : fd_(fd) {}
  ~LocalSocket() { close(); }

  // Starts a thread that writes what the socket could not take at once, with no need of the GIL.
  // A daemon has its event loop do that instead, which spares it a thread for each program.
  void flush_in_background();
  // Returns true if the caller must now see to it that `flush` is called.
  bool send(std::string_view message);
  // Returns whether nothing is left.
  bool flush();
  size_t unsent() const { return unsent_; }
  // Empty if nothing waits. No bytes mean that no more will come.
  std::optional<size_t> receive(char* buffer, size_t size);
  // Drops what the socket cannot take. From then on the descriptor is not touched.
  void close();

 private:
  bool write();
  void run();

  const int fd_;
  const Birthplace birthplace_;
  std::mutex mutex_;
  std::string backlog_;  // whose last `unsent_` bytes have not left
  std::atomic<size_t> unsent_{0};
  std::atomic<bool> closed_{false};
  Doorbell stuck_;
  std::unique_ptr<std::thread> flusher_;
};

}  // namespace kvxfer
