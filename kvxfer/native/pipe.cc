#include "pipe.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "event_queue.h"

namespace kvxfer {
namespace {

constexpr i64 kPatienceMs = 50;

class SocketPipe : public Pipe {
 public:
  explicit SocketPipe(int fd) : fd_(fd) {
    const timeval patience{0, kPatienceMs * 1000};
    fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) & ~O_NONBLOCK);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  }

  size_t write(const iovec* vectors, int count) override {
    const msghdr message = describe(vectors, count);
    return moved(sendmsg(fd_, &message, MSG_NOSIGNAL));
  }

  size_t read(const iovec* vectors, int count) override {
    msghdr message = describe(vectors, count);
    return moved(recvmsg(fd_, &message, MSG_WAITALL));
  }

  void wait_readable() override {
    pollfd readable{fd_, POLLIN, 0};
    poll(&readable, 1, -1);
  }

  void interrupt() override { shutdown(fd_, SHUT_RDWR); }

 private:
  static msghdr describe(const iovec* vectors, int count) {
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(vectors);
    message.msg_iovlen = count;
    return message;
  }

  static size_t moved(ssize_t result) {
    if (result > 0) return result;
    if (result == 0) throw WorkerError(kBroken, "the peer closed a TCP stream");
    if (errno == EAGAIN || errno == EINTR) return 0;
    throw WorkerError(kBroken, "a TCP stream broke: " + std::generic_category().message(errno));
  }

  const int fd_;
};

// One writer, one reader. Each keeps its own position and distrusts the other's.
class RingPipe : public Pipe {
 public:
  explicit RingPipe(SharedBytes ring)
      : mapping_(ring.data),
        shared_(*reinterpret_cast<Shared*>(mapping_.get())),
        data_(mapping_.get() + kHeaderBytes),
        size_(ring.size - kHeaderBytes) {}

  size_t write(const iovec* vectors, int count) override {
    const auto room = [&] { return size_ - checked(position_ - shared_.reader.position.load()); };
    return move(vectors, count, wait(shared_.reader, room, kPatienceMs), true, shared_.writer);
  }

  size_t read(const iovec* vectors, int count) override {
    return move(vectors, count, filled(kPatienceMs), false, shared_.reader);
  }

  void wait_readable() override {
    while (!filled(1000)) continue;
  }

  void interrupt() override {
    interrupted_ = true;
    shared_.writer.moved.ring_all();
    shared_.reader.moved.ring_all();
  }

 private:
  static constexpr size_t kHeaderBytes = 4096;
  static constexpr size_t kBurstBytes = 256 << 10;  // the peer hears of progress this often
  static constexpr i64 kSpinNs = 10'000;

  struct Side {
    std::atomic<u64> position;
    Doorbell moved;
  };
  struct Shared {
    Side writer, reader;
  };

  size_t checked(u64 used) const {
    if (used > size_) throw WorkerError(kViolated, "the peer corrupted the shared ring");
    return used;
  }

  size_t filled(i64 limit_ms) {
    const auto used = [&] { return checked(shared_.writer.position.load() - position_); };
    return wait(shared_.writer, used, limit_ms);
  }

  template <typename Measure>
  size_t wait(Side& peer, Measure measure, i64 limit_ms) {
    const u32 seen = peer.moved.count();
    if (interrupted_) throw WorkerError(kBroken, "the shared ring was closed");
    if (const size_t bytes = measure()) return bytes;
    peer.moved.wait(seen, kSpinNs, limit_ms * kMillisecond);
    return measure();
  }

  size_t move(const iovec* vectors, int count, size_t most, bool writing, Side& own) {
    most = std::min(most, kBurstBytes);
    size_t total = 0;
    for (int i = 0; i < count && total < most; ++i) {
      char* at = static_cast<char*>(vectors[i].iov_base);
      for (size_t left = std::min(vectors[i].iov_len, most - total); left;) {
        const size_t offset = (position_ + total) % size_, bytes = std::min(left, size_ - offset);
        writing ? std::memcpy(data_ + offset, at, bytes) : std::memcpy(at, data_ + offset, bytes);
        at += bytes, total += bytes, left -= bytes;
      }
    }
    if (!total) return 0;
    own.position.store(position_ += total);
    own.moved.ring();
    return total;
  }

  const std::shared_ptr<char> mapping_;
  Shared& shared_;
  char* const data_;
  const size_t size_;
  u64 position_ = 0;
  std::atomic<bool> interrupted_{false};
};

}  // namespace

std::unique_ptr<Pipe> make_socket_pipe(int fd) { return std::make_unique<SocketPipe>(fd); }

std::unique_ptr<Pipe> make_ring_pipe(SharedBytes ring) { return std::make_unique<RingPipe>(ring); }

}  // namespace kvxfer
