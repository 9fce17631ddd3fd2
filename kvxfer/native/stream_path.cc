// A frame, once begun, is always completed: with zeros by a sender that was cancelled, into a
// scratch buffer by a receiver that was. So a cancel costs no other transfer its stream. The zeros
// are harmless because a cancelled sender never confirms.
#include <algorithm>
#include <climits>
#include <deque>

#include "paths.h"

namespace kvxfer {
namespace {

constexpr size_t kFillerBytes = 64 << 10;

// A slice between the pool and the pipe. The order of the fields is that in which they may go.
struct Staged {
  Slice slice;
  std::unique_ptr<Buffer> buffer;  // if it is packed
  Completion copy;                 // between the pool and that buffer
};

// A lack of memory costs this channel, and not the endpoint with all its other peers.
std::unique_ptr<Buffer> take_buffer(const Channel& channel) {
  try {
    return std::make_unique<Buffer>(channel.device(), channel.tuning().packed_bytes);
  } catch (const std::exception& error) {
    throw WorkerError(kBroken, std::string("no memory for a bounce buffer: ") + error.what());
  }
}

class StreamPath : public Path {
 public:
  StreamPath(const Channel& channel, std::unique_ptr<Pipe> pipe)
      : pipe_(std::move(pipe)), sending_(channel.sending()), filler_(nullptr, kFillerBytes) {}

 protected:
  Signal signal() const override { return pipe_->signal(); }

  void stop() override {
    pipe_->close();
    staged_.clear();
  }

  // Pinned buffers are shared by all paths, so an idle peer holds none.
  Staged& stage(const Channel& channel, Slice slice) {
    Staged& staged = staged_.emplace_back(Staged{std::move(slice), nullptr, {}});
    if (!staged.slice.packed) return staged;
    staged.buffer = spare_ ? std::move(spare_) : take_buffer(channel);
    return staged;
  }

  void drop(const Channel& channel, std::deque<Staged>::iterator staged) {
    if (staged->buffer && !channel.device()) spare_ = std::move(staged->buffer);
    staged_.erase(staged);
  }

  void expect_header() {
    vectors_.assign({{&header_, sizeof header_}});
    next_ = 0, left_ = sizeof header_;
  }

  void add_data(const Staged& staged) {
    left_ += header_.bytes;
    if (staged.buffer) return vectors_.push_back({staged.buffer->data(), header_.bytes});
    walk(staged.slice, sending_ ? kPack : kUnpack, 0, [&](u64 src, u64 dst, u64 bytes) {
      vectors_.push_back({reinterpret_cast<void*>(sending_ ? src : dst), bytes});
    });
  }

  // Puts the filler in the place of what is left of the frame's data.
  void fill_rest() {
    vectors_.resize(next_ + (left_ > header_.bytes));
    for (size_t bytes = std::min<size_t>(left_, header_.bytes); bytes;) {
      vectors_.push_back({filler_.data(), std::min(bytes, kFillerBytes)});
      bytes -= vectors_.back().iov_len;
    }
  }

  // Moves `vectors_`. Returns false if the pipe takes no more for now, or the slice is cancelled.
  bool pump(const Slice* slice) {
    while (left_ && !(slice && slice->cancelled())) {
      size_t moved =
          pipe_->move(&vectors_[next_], std::min<size_t>(IOV_MAX, vectors_.size() - next_));
      if (!moved) break;
      counters.writes += sending_;
      left_ -= moved;
      for (; moved && moved >= vectors_[next_].iov_len; ++next_) moved -= vectors_[next_].iov_len;
      if (!moved) continue;
      iovec& part = vectors_[next_];
      part = {static_cast<char*>(part.iov_base) + moved, part.iov_len - moved};
    }
    return !left_;
  }

  std::deque<Staged> staged_;  // oldest first
  Frame header_{};
  size_t left_ = 0;         // of the frame that is in the pipe
  bool has_slice_ = false;  // that frame's data is a staged slice's, and not the filler

 private:
  const std::unique_ptr<Pipe> pipe_;
  const bool sending_;
  Buffer filler_;
  std::unique_ptr<Buffer> spare_;
  std::vector<iovec> vectors_;
  size_t next_ = 0;
};

// The GPU packs the next slices while the oldest is written.
class SendingPath : public StreamPath {
 public:
  using StreamPath::StreamPath;

 private:
  Wish step(Channel& channel, Copier& copier, std::optional<Slice> slice) override {
    if (slice) {
      Staged& staged = stage(channel, std::move(*slice));
      if (staged.buffer) staged.copy = copier.start(staged.slice, kPack, staged.buffer->data());
      if (staged_.size() < channel.tuning().depth) return {Wish::kNow, true, held()};
    }
    abandon_cancelled(channel);
    if (!left_ && !staged_.empty()) {
      staged_.front().copy.wait();
      header_ = staged_.front().slice.frame, has_slice_ = true;
      expect_header();
      add_data(staged_.front());
    }
    if (!pump(has_slice_ ? &staged_.front().slice : nullptr))
      return {Wish::kOnSignal, false, held()};
    if (std::exchange(has_slice_, false)) {
      channel.finish(staged_.front().slice, *this, copier);
      drop(channel, staged_.begin());
    }
    return {staged_.empty() ? Wish::kNever : Wish::kNow, true, held()};
  }

  void abandon_cancelled(Channel& channel) {
    for (size_t i = staged_.size(); i--;) {
      if (!staged_[i].slice.cancelled()) continue;
      if (!i && std::exchange(has_slice_, false)) fill_rest();
      staged_[i].copy.wait();
      channel.abandon(staged_[i].slice);
      drop(channel, staged_.begin() + i);
    }
  }

  u32 held() const { return staged_.size(); }
};

// The GPU unpacks the last slice while the next is read.
class ReceivingPath : public StreamPath {
 public:
  ReceivingPath(const Channel& channel, std::unique_ptr<Pipe> pipe)
      : StreamPath(channel, std::move(pipe)) {
    expect_header();
  }

 private:
  Wish step(Channel& channel, Copier& copier, std::optional<Slice>) override {
    const bool more = read(channel, copier);
    const size_t unfinished = more ? std::max(channel.tuning().depth, 1u) - 1 : has_slice_;
    while (staged_.size() > unfinished) {
      staged_.front().copy.wait();
      channel.finish(staged_.front().slice, *this, copier);
      drop(channel, staged_.begin());
    }
    return {more ? Wish::kNow : Wish::kOnSignal, false, u32(staged_.size())};
  }

  // Returns true at the end of a frame.
  bool read(Channel& channel, Copier& copier) {
    if (!in_data_) {
      if (!pump(nullptr)) return false;
      in_data_ = true;
      claim(channel);
    }
    if (has_slice_ && staged_.back().slice.cancelled()) {
      channel.abandon(staged_.back().slice);
      drop(channel, staged_.end() - 1);
      has_slice_ = false;
      fill_rest();
    }
    if (!pump(has_slice_ ? &staged_.back().slice : nullptr)) return false;
    if (std::exchange(has_slice_, false) && staged_.back().buffer) {
      Staged& staged = staged_.back();
      staged.copy = copier.start(staged.slice, kUnpack, staged.buffer->data());
    }
    in_data_ = false;
    expect_header();
    return true;
  }

  void claim(Channel& channel) {
    auto slice = channel.claim(header_);
    if (!slice) return left_ = header_.bytes, fill_rest();
    slice->packed &= header_.bytes <= channel.tuning().packed_bytes;
    if (channel.device() && !slice->packed)
      throw WorkerError(kViolated, "the peer's frame is too long");
    add_data(stage(channel, std::move(*slice)));
    has_slice_ = true;
  }

  bool in_data_ = false;
};

}  // namespace

std::unique_ptr<Path> make_stream_path(const Channel& channel, std::unique_ptr<Pipe> pipe) {
  if (const auto& device = channel.device()) {  // pinning takes milliseconds
    Device::Scope scope(device.get());
    const Tuning& tuning = channel.tuning();
    device->prepare_pinned(tuning.packed_bytes, tuning.depth * channel.pool().tuning().workers);
  }
  if (channel.sending()) return std::make_unique<SendingPath>(channel, std::move(pipe));
  return std::make_unique<ReceivingPath>(channel, std::move(pipe));
}

}  // namespace kvxfer
