// Each slice ends in a write with an immediate, which carries its frame and tells the receiver that
// all of it has landed. The receiver answers each with a credit, in order, and only then does the
// sender let the slice go: with no slice in flight, the receiver has seen every write.
#include "rdma/paths.h"

#include <algorithm>
#include <cstring>

namespace kvxfer {
namespace {

enum Immediate : u32 { kDirectSlice = 1, kPackedSlice = 2 };

// Both sides lay theirs out alike: a ring of headers for direct slices, then a ring of slots, each
// for a packed slice behind its header.
struct BounceBuffer {
  static constexpr u64 kHeaders = QueuePair::kReceiveDepth, kSlots = 4, kHeaderBytes = 256;
  u64 packed_bytes;

  u64 header(u64 count) const { return count % kHeaders * kHeaderBytes; }
  u64 slot(u64 count) const { return kHeaders * kHeaderBytes + count % kSlots * slot_bytes(); }
  u64 slot_bytes() const { return (packed_bytes / kHeaderBytes + 2) * kHeaderBytes; }
  u64 bytes() const { return slot(0) + kSlots * slot_bytes(); }
};

Span checked(const Channel& channel, Span bounce) {
  if (bounce.size == bounce_buffer_bytes(channel)) return bounce;
  throw std::invalid_argument("a bounce buffer has the wrong size");
}

class Keys {
 public:
  Keys(std::vector<Span> spans, const char* whose) : spans_(std::move(spans)), whose_(whose) {}

  // Shortens `bytes` to what the same key covers.
  Keyed find(u64 address, u64& bytes) {
    if (address - last_.address >= last_.size) search(address);
    bytes = std::min(bytes, last_.size - (address - last_.address));
    return last_.at(address - last_.address);
  }

 private:
  void search(u64 address) {
    auto after = std::partition_point(spans_.begin(), spans_.end(),
                                      [&](const Span& span) { return span.address <= address; });
    if (after == spans_.begin() || address - after[-1].address >= after[-1].size) {
      throw WorkerError(kViolated,
                        std::string("a write lies outside the ") + whose_ + " registered memory");
    }
    last_ = after[-1];
  }

  const std::vector<Span> spans_;
  const char* const whose_;
  Span last_{};
};

class RdmaPath : public Path {
 public:
  RdmaPath(std::shared_ptr<QueuePair> queue, Span bounce)
      : queue_(std::move(queue)), bounce_buffer_(reinterpret_cast<char*>(bounce.address)) {}

 protected:
  Signal signal() const override { return {queue_->fd(), EPOLLIN}; }

  // When to look for the next arrival. `busy`: this turn has had something to do.
  Wish::When next_look(const Channel& channel, bool busy) {
    const i64 now = now_ns();
    if (busy) busy_ns_ = now;
    if (busy || now - busy_ns_ < channel.tuning().spin_ns) return Wish::kNow;
    return queue_->arm() ? Wish::kOnSignal : Wish::kNow;
  }

  // Where the next slice of its kind lies in both bounce buffers.
  u64 next_offset(const Channel& channel, bool packed) {
    const BounceBuffer layout{channel.tuning().packed_bytes};
    return packed ? layout.slot(packed_slices_++) : layout.header(direct_slices_++);
  }

  const std::shared_ptr<QueuePair> queue_;
  char* const bounce_buffer_;

 private:
  u64 direct_slices_ = 0, packed_slices_ = 0;
  i64 busy_ns_ = 0;
};

class SendingPath : public RdmaPath {
 public:
  SendingPath(const Channel& channel, std::shared_ptr<QueuePair> queue, Span bounce,
              Span peer_bounce, Keys pool, Keys peer_pool, u32 max_write)
      : RdmaPath(std::move(queue), checked(channel, bounce)),
        pool_(std::move(pool)),
        peer_pool_(std::move(peer_pool)),
        bounce_(bounce),
        peer_bounce_(checked(channel, peer_bounce)),
        max_write_(max_write),
        window_(channel.tuning().least_window) {}

 private:
  struct Flight {
    Slice slice;
    i64 sent_ns;
  };

  Wish step(Channel& channel, Copier& copier, std::optional<Slice> slice) override {
    bool busy = bool(slice);
    if (slice) send(channel, copier, std::move(*slice));
    for (; queue_->arrival(); busy = true) land(channel, copier);
    const Wish::When when = flights_.empty() ? Wish::kNever : next_look(channel, busy);
    const bool full = flights_.size() == BounceBuffer::kHeaders ||
                      slots_used_ == BounceBuffer::kSlots || flying_bytes_ >= window_;
    return {when, !full && !queue_->backlogged(), u32(flights_.size())};
  }

  void send(Channel& channel, Copier& copier, Slice slice) {
    const u64 offset = next_offset(channel, slice.packed);
    std::memcpy(bounce_buffer_ + offset, &slice.frame, sizeof(Frame));
    const Keyed from = bounce_.at(offset), to = peer_bounce_.at(offset);
    if (slice.packed) {
      copier.copy(slice, kPack, bounce_buffer_ + offset + BounceBuffer::kHeaderBytes);
      u64 done = 0;
      const u64 bytes = BounceBuffer::kHeaderBytes + slice.frame.bytes;
      for (; bytes - done > max_write_; done += max_write_)
        queue_->write(from + done, to + done, max_write_);
      queue_->notify(from + done, to + done, bytes - done, kPackedSlice);
      counters.writes += done / max_write_ + 1;
    } else {
      counters.writes += write_fragments(slice);
      queue_->notify(from, to, sizeof(Frame), kDirectSlice);
    }
    slots_used_ += slice.packed;
    flying_bytes_ += slice.frame.bytes;
    flights_.push_back({std::move(slice), now_ns()});
  }

  u64 write_fragments(const Slice& slice) {
    QueuePair& queue = *queue_;
    u64 writes = 0;
    walk(slice, kDirect, 0, [&](u64 src, u64 dst, u64 left) {
      for (u64 bytes; left; src += bytes, dst += bytes, left -= bytes, ++writes) {
        bytes = std::min(left, max_write_);
        const Keyed from = pool_.find(src, bytes), to = peer_pool_.find(dst, bytes);
        queue.write(from, to, bytes);
      }
    });
    return writes;
  }

  void land(Channel& channel, Copier& copier) {
    if (flights_.empty()) throw WorkerError(kViolated, "the peer sent a credit that was not due");
    auto& [slice, sent_ns] = flights_.front();
    const i64 waited = now_ns() - sent_ns;
    const Tuning& rule = channel.tuning();
    if (waited < rule.quick_credit_ns)
      window_ = std::min(window_ + slice.frame.bytes, rule.most_window);
    if (waited > rule.slow_credit_ns) window_ = std::max(window_ / 2, rule.least_window);
    slots_used_ -= slice.packed;
    flying_bytes_ -= slice.frame.bytes;
    channel.finish(slice, *this, copier);
    flights_.pop_front();
  }

  Keys pool_, peer_pool_;
  const Span bounce_, peer_bounce_;
  const u64 max_write_;
  std::deque<Flight> flights_;
  u64 slots_used_ = 0, flying_bytes_ = 0, window_;
};

class ReceivingPath : public RdmaPath {
 public:
  using RdmaPath::RdmaPath;

 private:
  Wish step(Channel& channel, Copier& copier, std::optional<Slice>) override {
    const auto immediate = queue_->arrival();
    if (immediate) receive(channel, copier, *immediate), queue_->send_empty();
    return {next_look(channel, bool(immediate))};
  }

  void receive(Channel& channel, Copier& copier, u32 immediate) {
    const bool packed = immediate == kPackedSlice;
    if (!packed && immediate != kDirectSlice)
      throw WorkerError(kViolated, "the peer sent an unknown immediate");
    char* const header = bounce_buffer_ + next_offset(channel, packed);
    Frame frame;  // a copy, because the peer can still write the original
    std::memcpy(&frame, header, sizeof frame);
    if (packed && frame.bytes > channel.tuning().packed_bytes) {
      throw WorkerError(kViolated, "the peer's frame is too long");
    }
    // Also for an ended job, whose writes must not land after its blocks are reused.
    if (!packed && copier.device()) copier.device()->flush_rdma_writes();
    auto slice = channel.claim(frame);
    if (!slice) return;
    slice->packed = packed;
    if (packed) copier.copy(*slice, kUnpack, header + BounceBuffer::kHeaderBytes);
    channel.finish(*slice, *this, copier);
  }
};

}  // namespace

u64 bounce_buffer_bytes(const Channel& channel) {
  return BounceBuffer{channel.tuning().packed_bytes}.bytes();
}

std::unique_ptr<Path> make_rdma_sending_path(const Channel& channel,
                                             std::shared_ptr<QueuePair> queue, Span bounce,
                                             Span peer_bounce, std::vector<Span> pool,
                                             std::vector<Span> peer_pool, u32 max_write) {
  return std::make_unique<SendingPath>(channel, std::move(queue), bounce, peer_bounce,
                                       Keys(std::move(pool), "sender's"),
                                       Keys(std::move(peer_pool), "receiver's"), max_write);
}

std::unique_ptr<Path> make_rdma_receiving_path(const Channel& channel,
                                               std::shared_ptr<QueuePair> queue, Span bounce) {
  return std::make_unique<ReceivingPath>(std::move(queue), checked(channel, bounce));
}

}  // namespace kvxfer
