// Each piece ends in a write with an immediate, which carries its frame and tells the receiver that
// all of it has landed. The receiver answers each with a credit, in order, and only then does the
// sender let the piece go: with no piece in flight, the receiver has seen every write.
#include "rdma/workers.h"

#include <algorithm>
#include <cstring>

namespace kvxfer {
namespace {

enum Immediate : u32 { kDirectPiece = 1, kPackedPiece = 2 };

// Bytes in flight follow the link's speed, so that a cancel drains soon on a slow link, and a slow
// lane leaves the work to faster ones.
constexpr u64 kLeastWindow = 1 << 20, kMostWindow = 32 << 20;
constexpr i64 kQuickCredit = 5 * kMillisecond, kSlowCredit = 20 * kMillisecond;

class Keys {
 public:
  Keys(std::vector<Span> spans, const char* whose) : spans_(std::move(spans)), whose_(whose) {}

  // Shortens `bytes` to what the same key covers.
  Keyed find(u64 address, u64& bytes) {
    if (address - last_.address >= last_.bytes) search(address);
    bytes = std::min(bytes, last_.bytes - (address - last_.address));
    return last_.start + (address - last_.address);
  }

 private:
  void search(u64 address) {
    auto after = std::partition_point(spans_.begin(), spans_.end(),
                                      [&](const Span& span) { return span.address <= address; });
    if (after == spans_.begin() || address - after[-1].address >= after[-1].bytes) {
      throw LaneError(kViolated,
                      std::string("a write lies outside the ") + whose_ + " registered memory");
    }
    last_ = after[-1];
  }

  const std::vector<Span> spans_;
  const char* const whose_;
  Span last_{};
};

class RdmaLane : public Lane {
 protected:
  RdmaLane(std::shared_ptr<QueuePair> queue, char* mailbox)
      : queue_(std::move(queue)), mailbox_(mailbox) {}

  void interrupt() override { queue_->interrupt(); }

  // For a lane that has had nothing to do since `since`.
  void rest(const Channel& channel, i64 since) {
    if (now_ns() - since < channel.tuning().spin_ns) return relax();
    queue_->sleep();
  }

  // Where the next piece of its kind lies in both mailboxes.
  u64 next_offset(const Channel& channel, bool packed) {
    const Mailbox layout{channel.tuning().packed_bytes};
    return packed ? layout.slot(packed_pieces_++) : layout.header(direct_pieces_++);
  }

  const std::shared_ptr<QueuePair> queue_;
  char* const mailbox_;

 private:
  u64 direct_pieces_ = 0, packed_pieces_ = 0;
};

class SendingLane : public RdmaLane {
 public:
  SendingLane(std::shared_ptr<QueuePair> queue, char* mailbox, Reach reach)
      : RdmaLane(std::move(queue), mailbox),
        pool_(std::move(reach.pool), "sender's"),
        peer_pool_(std::move(reach.peer_pool), "receiver's"),
        own_mailbox_(reach.mailbox),
        peer_mailbox_(reach.peer_mailbox),
        max_write_(reach.max_write) {}

 private:
  struct Flight {
    Piece piece;
    i64 sent_ns;
  };

  // With pieces in flight it sleeps until a credit, not on the bell: the link is busy till then.
  void run(Channel& channel, Mover& mover) override {
    for (i64 busy_ns = 0; !channel.stopping();) {
      if (queue_->arrival()) {
        land(channel, mover);
      } else if (auto piece = next_piece(channel)) {
        send(channel, mover, std::move(*piece));
      } else {
        if (!flights_.empty()) rest(channel, busy_ns);
        continue;
      }
      busy_ns = now_ns();
    }
  }

  std::optional<Piece> next_piece(Channel& channel) {
    if (flights_.empty()) return channel.wait();
    if (flights_.size() == Mailbox::kHeaders || slots_used_ == Mailbox::kSlots ||
        flying_bytes_ >= window_) {
      return std::nullopt;
    }
    const u32 rings = channel.bell().count();
    if (rings == rings_when_empty_) return std::nullopt;  // spares the channel's lock while we spin
    auto piece = channel.take();
    if (!piece) rings_when_empty_ = rings;
    return piece;
  }

  void send(Channel& channel, Mover& mover, Piece piece) {
    const u64 offset = next_offset(channel, piece.packed);
    std::memcpy(mailbox_ + offset, &piece.frame, sizeof(Frame));
    const Keyed from = own_mailbox_ + offset, to = peer_mailbox_ + offset;
    if (piece.packed) {
      mover.copy(piece, kPack, mailbox_ + offset + Mailbox::kHeaderBytes);
      u64 done = 0;
      const u64 bytes = Mailbox::kHeaderBytes + piece.frame.bytes;
      for (; bytes - done > max_write_; done += max_write_)
        queue_->write(from + done, to + done, max_write_);
      queue_->notify(from + done, to + done, bytes - done, kPackedPiece);
      counters.writes += done / max_write_ + 1;
    } else {
      counters.writes += write_fragments(piece);
      queue_->notify(from, to, sizeof(Frame), kDirectPiece);
    }
    slots_used_ += piece.packed;
    flying_bytes_ += piece.frame.bytes;
    flights_.push_back({std::move(piece), now_ns()});
  }

  u64 write_fragments(const Piece& piece) {
    QueuePair& queue = *queue_;
    u64 writes = 0;
    walk(piece, kDirect, 0, [&](u64 src, u64 dst, u64 left) {
      for (u64 bytes; left; src += bytes, dst += bytes, left -= bytes, ++writes) {
        bytes = std::min(left, max_write_);
        const Keyed from = pool_.find(src, bytes), to = peer_pool_.find(dst, bytes);
        queue.write(from, to, bytes);
      }
    });
    return writes;
  }

  void land(Channel& channel, Mover& mover) {
    if (flights_.empty()) throw LaneError(kViolated, "the peer sent a credit that was not due");
    auto& [piece, sent_ns] = flights_.front();
    const i64 waited = now_ns() - sent_ns;
    if (waited < kQuickCredit) window_ = std::min(window_ + piece.frame.bytes, kMostWindow);
    if (waited > kSlowCredit) window_ = std::max(window_ / 2, kLeastWindow);
    slots_used_ -= piece.packed;
    flying_bytes_ -= piece.frame.bytes;
    channel.finish(piece, *this, mover);
    flights_.pop_front();
    rings_when_empty_.reset();
  }

  Keys pool_, peer_pool_;
  const Keyed own_mailbox_, peer_mailbox_;
  const u64 max_write_;
  std::deque<Flight> flights_;
  u64 slots_used_ = 0, flying_bytes_ = 0, window_ = kLeastWindow;
  std::optional<u32> rings_when_empty_;
};

class ReceivingLane : public RdmaLane {
 public:
  ReceivingLane(std::shared_ptr<QueuePair> queue, char* mailbox)
      : RdmaLane(std::move(queue), mailbox) {}

 private:
  void run(Channel& channel, Mover& mover) override {
    for (i64 busy_ns = 0; !channel.stopping();) {
      if (const auto immediate = queue_->arrival()) {
        receive(channel, mover, *immediate);
        queue_->send_empty();
        busy_ns = now_ns();
      } else {
        rest(channel, busy_ns);
      }
    }
  }

  void receive(Channel& channel, Mover& mover, u32 immediate) {
    const bool packed = immediate == kPackedPiece;
    if (!packed && immediate != kDirectPiece)
      throw LaneError(kViolated, "the peer sent an unknown immediate");
    char* const header = mailbox_ + next_offset(channel, packed);
    Frame frame;  // a copy, because the peer can still write the original
    std::memcpy(&frame, header, sizeof frame);
    if (packed && frame.bytes > channel.tuning().packed_bytes) {
      throw LaneError(kViolated, "the peer's frame is too long");
    }
    // Also for an ended job, whose writes must not land after its blocks are reused.
    if (!packed && mover.device()) mover.device()->flush_rdma_writes();
    auto piece = channel.claim(frame);
    if (!piece) return;
    piece->packed = packed;
    if (packed) mover.copy(*piece, kUnpack, header + Mailbox::kHeaderBytes);
    channel.finish(*piece, *this, mover);
  }
};

}  // namespace

std::unique_ptr<Lane> make_rdma_sending_lane(std::shared_ptr<QueuePair> queue, char* mailbox,
                                             Reach reach) {
  return std::make_unique<SendingLane>(std::move(queue), mailbox, std::move(reach));
}

std::unique_ptr<Lane> make_rdma_receiving_lane(std::shared_ptr<QueuePair> queue, char* mailbox) {
  return std::make_unique<ReceivingLane>(std::move(queue), mailbox);
}

}  // namespace kvxfer
