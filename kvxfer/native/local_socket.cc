#include "local_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

namespace kvxfer {

constexpr size_t kKeptBytes = 1 << 20;
constexpr int kFullSocketMilliseconds = 20;  // by which `close` may be late
constexpr i64 kIdleNs = 3600'000 * kMillisecond;

void LocalSocket::flush_in_background() {
  flusher_ = std::make_unique<std::thread>([this] { run(); });
}

bool LocalSocket::send(std::string_view message) {
  std::lock_guard lock(mutex_);
  if (closed_) return false;
  backlog_ += message;  // first, so that a lack of memory cannot cut a message short
  if (unsent_.fetch_add(message.size()) || write()) return false;
  stuck_.ring();
  return !flusher_;
}

bool LocalSocket::flush() {
  std::lock_guard lock(mutex_);
  return closed_ || write();
}

std::optional<size_t> LocalSocket::receive(char* buffer, size_t size) {
  const ssize_t count = closed_ ? 0 : recv(fd_, buffer, size, MSG_DONTWAIT);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  return count < 0 ? 0 : count;
}

void LocalSocket::close() {
  // A forked child has no such thread, and the mutex may be held for ever.
  if (birthplace_.inherited()) return void(flusher_.release());
  std::unique_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  write();
  lock.unlock();
  stuck_.ring();
  if (flusher_) flusher_->join();
}

bool LocalSocket::write() {
  while (unsent_) {
    const char* const next = backlog_.data() + backlog_.size() - unsent_;
    const ssize_t count = ::send(fd_, next, unsent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0 && errno == EAGAIN) break;
    unsent_ -= count < 0 ? unsent_.load() : count;  // after an error, reading finds out why
  }
  if (unsent_ <= backlog_.size() / 2) backlog_.erase(0, backlog_.size() - unsent_);
  if (!unsent_ && backlog_.capacity() > kKeptBytes) backlog_.shrink_to_fit();
  return !unsent_;
}

void LocalSocket::run() {
  pthread_setname_np(pthread_self(), "kvxfer-flusher");
  for (u32 seen = stuck_.count(); !closed_; seen = stuck_.count()) {
    pollfd room{fd_, POLLOUT, 0};
    if (flush()) {
      stuck_.wait(seen, 0, kIdleNs);
    } else {
      poll(&room, 1, kFullSocketMilliseconds);
    }
  }
}

}  // namespace kvxfer
