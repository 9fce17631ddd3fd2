// A frame, once begun, is always completed: with zeros by a sender that was cancelled, into a
// scratch buffer by a receiver that was. So a cancel costs no other transfer its stream. The zeros
// are harmless because a cancelled sender never confirms.
#include <algorithm>
#include <climits>

#include "workers.h"

namespace kvxfer {
namespace {

constexpr size_t kFillerBytes = 64 << 10;

class StreamWorker : public Worker {
 public:
  StreamWorker(const Channel& channel, std::unique_ptr<Pipe> pipe)
      : pipe_(std::move(pipe)),
        sending_(channel.sending()),
        staging_(channel.device(), channel.tuning().packed_bytes),
        filler_(nullptr, kFillerBytes) {}

 private:
  void run(Channel& channel, Copier& copier) override {
    while (!channel.stopping()) sending_ ? send(channel, copier) : receive(channel, copier);
  }

  void interrupt() override { pipe_->interrupt(); }

  void send(Channel& channel, Copier& copier) {
    auto slice = channel.wait();
    if (!slice) return;
    Frame frame = slice->frame;
    vectors_.assign({{&frame, sizeof frame}});
    if (slice->packed) copier.copy(*slice, kPack, staging_.data());
    describe(*slice);
    const size_t left = transfer(sizeof frame + frame.bytes, &*slice);
    if (!left) return channel.finish(*slice, *this, copier);
    channel.abandon(*slice);
    const size_t of_frame = left - std::min<size_t>(left, frame.bytes);
    vectors_.assign({{reinterpret_cast<char*>(&frame + 1) - of_frame, of_frame}});
    transfer(of_frame, nullptr);
    fill(left - of_frame);
  }

  void receive(Channel& channel, Copier& copier) {
    Frame frame;
    pipe_->wait_readable();
    vectors_.assign({{&frame, sizeof frame}});
    transfer(sizeof frame, nullptr);
    auto slice = channel.claim(frame);
    if (!slice) return fill(frame.bytes);
    slice->packed &= frame.bytes <= staging_.size();
    if (copier.device() && !slice->packed)
      throw WorkerError(kViolated, "the peer's frame is too long");
    vectors_.clear();
    describe(*slice);
    if (const size_t left = transfer(frame.bytes, &*slice)) {
      channel.abandon(*slice);
      return fill(left);
    }
    if (slice->packed) copier.copy(*slice, kUnpack, staging_.data());
    channel.finish(*slice, *this, copier);
  }

  void describe(const Slice& slice) {
    if (slice.packed) return vectors_.push_back({staging_.data(), slice.frame.bytes});
    walk(slice, sending_ ? kPack : kUnpack, 0, [&](u64 src, u64 dst, u64 bytes) {
      vectors_.push_back({reinterpret_cast<void*>(sending_ ? src : dst), bytes});
    });
  }

  // Moves `vectors_`, which hold `left` bytes. Returns what is left if the slice is cancelled.
  size_t transfer(size_t left, const Slice* slice) {
    iovec* next = vectors_.data();
    while (left && !(slice && slice->cancelled())) {
      const int count = std::min<size_t>(IOV_MAX, vectors_.data() + vectors_.size() - next);
      size_t moved = sending_ ? pipe_->write(next, count) : pipe_->read(next, count);
      counters.writes += sending_ && moved;
      left -= moved;
      for (; moved && moved >= next->iov_len; ++next) moved -= next->iov_len;
      if (moved) *next = {static_cast<char*>(next->iov_base) + moved, next->iov_len - moved};
    }
    return left;
  }

  void fill(size_t bytes) {
    for (size_t step; bytes; bytes -= step) {
      step = std::min(bytes, kFillerBytes);
      vectors_.assign({{filler_.data(), step}});
      transfer(step, nullptr);
    }
  }

  const std::unique_ptr<Pipe> pipe_;
  const bool sending_;
  Buffer staging_, filler_;
  std::vector<iovec> vectors_;
};

}  // namespace

std::unique_ptr<Worker> make_stream_worker(const Channel& channel, std::unique_ptr<Pipe> pipe) {
  return std::make_unique<StreamWorker>(channel, std::move(pipe));
}

}  // namespace kvxfer
