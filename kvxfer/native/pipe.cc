#include "pipe.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "event_queue.h"

namespace kvxfer {
namespace {

class SocketPipe : public Pipe {
 public:
  SocketPipe(int fd, bool writing, u32 waking_bytes)
      : fd_(fd), writing_(writing), waking_bytes_(waking_bytes) {}

  size_t move(const iovec* vectors, int count) override {
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(vectors);
    message.msg_iovlen = count;
    const ssize_t moved = writing_ ? sendmsg(fd_, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                   : recvmsg(fd_, &message, MSG_DONTWAIT);
    if (moved > 0) return moved;
    if (moved == 0) throw WorkerError(kBroken, "the peer closed a TCP stream");
    if (errno != EAGAIN && errno != EINTR)
      throw WorkerError(kBroken, "a TCP stream broke: " + std::generic_category().message(errno));
    if (!writing_ && waking_bytes_) await(vectors, count);
    return 0;
  }

  Signal signal() const override { return {fd_, writing_ ? EPOLLOUT : EPOLLIN}; }
  void close() override { shutdown(fd_, SHUT_RDWR); }

 private:
  // A frame is always completed, so no worker need wake for each of its packets. Before Linux
  // 4.18, a mark that the socket's buffer cannot hold would never be reached.
  void await(const iovec* vectors, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; ++i) bytes += vectors[i].iov_len;
    int buffer = 0;
    socklen_t size = sizeof buffer;
    getsockopt(fd_, SOL_SOCKET, SO_RCVBUF, &buffer, &size);
    const int mark = std::min<size_t>({bytes, waking_bytes_, size_t(buffer) / 4});
    if (std::exchange(mark_, mark) != mark)
      setsockopt(fd_, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
  }

  const int fd_;
  const bool writing_;
  const size_t waking_bytes_;
  int mark_ = 1;
};

// One writer, one reader. Each keeps its own position and distrusts the other's.
class RingPipe : public Pipe {
 public:
  RingPipe(SharedBytes ring, bool writing)
      : mapping_(ring.data),
        writing_(writing),
        own_(reinterpret_cast<Side*>(mapping_.get())[!writing]),
        peer_(reinterpret_cast<Side*>(mapping_.get())[writing]),
        data_(mapping_.get() + kHeaderBytes),
        size_(ring.size - kHeaderBytes) {}

  size_t move(const iovec* vectors, int count) override {
    const u64 theirs = peer_.position.load();
    const u64 used = writing_ ? position_ - theirs : theirs - position_;
    if (used > size_) throw WorkerError(kViolated, "the peer corrupted the shared ring");
    const size_t most = std::min<size_t>(writing_ ? size_ - used : used, kBurstBytes);
    size_t total = 0;
    for (int i = 0; i < count && total < most; ++i) {
      char* at = static_cast<char*>(vectors[i].iov_base);
      for (size_t left = std::min(vectors[i].iov_len, most - total); left;) {
        const size_t offset = (position_ + total) % size_, bytes = std::min(left, size_ - offset);
        writing_ ? std::memcpy(data_ + offset, at, bytes) : std::memcpy(at, data_ + offset, bytes);
        at += bytes, total += bytes, left -= bytes;
      }
    }
    if (!total) return 0;
    own_.position.store(position_ += total);
    own_.moved.ring();
    return total;
  }

  Signal signal() const override { return {-1, 0, &peer_.moved}; }

 private:
  static constexpr size_t kHeaderBytes = 4096;
  static constexpr size_t kBurstBytes = 256 << 10;  // the peer hears of progress this often

  // The header has the writer's, and then the reader's.
  struct Side {
    std::atomic<u64> position;
    Doorbell moved;
  };

  const std::shared_ptr<char> mapping_;
  const bool writing_;
  Side &own_, &peer_;
  char* const data_;
  const size_t size_;
  u64 position_ = 0;
};

}  // namespace

std::unique_ptr<Pipe> make_socket_pipe(int fd, bool writing, u32 waking_bytes) {
  return std::make_unique<SocketPipe>(fd, writing, waking_bytes);
}

std::unique_ptr<Pipe> make_ring_pipe(SharedBytes ring, bool writing) {
  return std::make_unique<RingPipe>(ring, writing);
}

}  // namespace kvxfer
