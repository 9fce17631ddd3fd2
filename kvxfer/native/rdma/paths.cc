// Each slice ends in a write with an immediate, which carries its frame and tells the receiver that
// all of it has landed. The receiver answers each with a credit, in order, and only then does the
// sender let the slice go: with no slice in flight, the receiver has seen every write.
#include "rdma/paths.h"

#include <algorithm>
#include <cstring>

namespace kvxfer {
namespace {

enum Immediate : u32 { kDirectSlice = 1, kPackedSlice = 2 };

class Keys {
 public:
  Keys(std::vector<Span> spans, const char* whose) : spans_(std::move(spans)), whose_(whose) {}

  bool empty() const { return spans_.empty(); }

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
  RdmaPath(const Channel& channel, std::shared_ptr<QueuePair> queue, const Bounce& bounce)
      : queue_(std::move(queue)), bounce_(bounce.checked(channel)) {}

 protected:
  Signal signal() const override { return {queue_->fd(), EPOLLIN}; }

  // When to look for the next arrival. `busy`: this turn has had something to do.
  Wish::When next_look(const Channel& channel, bool busy) {
    const i64 now = now_ns();
    if (busy) busy_ns_ = now;
    if (busy || now - busy_ns_ < channel.tuning().spin_ns) return Wish::kNow;
    return queue_->arm() ? Wish::kOnSignal : Wish::kNow;
  }

  u64 count_slice(bool packed) { return packed ? packed_slices_++ : direct_slices_++; }

  void copy_packed(Copier& copier, const Slice& slice, Mode mode, u64 count) const {
    const u64 dense = bounce_.bytes(count).address;
    bounce_.ring ? copier.copy_nearby(slice, mode, dense)
                 : copier.copy(slice, mode, reinterpret_cast<char*>(dense));
  }

  const std::shared_ptr<QueuePair> queue_;
  const Bounce bounce_;

 private:
  u64 direct_slices_ = 0, packed_slices_ = 0;
  i64 busy_ns_ = 0;
};

class SendingPath : public RdmaPath {
 public:
  SendingPath(const Channel& channel, std::shared_ptr<QueuePair> queue, const Bounce& bounce,
              const Bounce& peer_bounce, Keys pool, Keys peer_pool, u32 max_write)
      : RdmaPath(channel, std::move(queue), bounce),
        pool_(std::move(pool)),
        peer_pool_(std::move(peer_pool)),
        peer_bounce_(peer_bounce.checked(channel)),
        max_write_(max_write),
        window_(channel.tuning().least_window) {}

 private:
  struct Flight {
    Slice slice;
    i64 sent_ns;
  };

  Wish step(Channel& channel, Copier& copier, std::optional<Slice> slice) override {
    bool busy = bool(slice);
    if (slice) send(copier, std::move(*slice));
    for (; queue_->arrival(); busy = true) land(channel, copier);
    const Wish::When when = flights_.empty() ? Wish::kNever : next_look(channel, busy);
    const bool full = flights_.size() == Bounce::kHeaders || slots_used_ == Bounce::kSlots ||
                      flying_bytes_ >= window_;
    return {when, !full && !queue_->backlogged(), u32(flights_.size())};
  }

  bool packs_all() const override { return pool_.empty() || peer_pool_.empty(); }

  void hand_back(Channel& channel, Copier& copier, u64 taken) override {
    if (taken < landed_ || taken - landed_ > flights_.size())
      throw std::invalid_argument("the peer names slices that were not on their way");
    while (landed_ < taken) land(channel, copier);
    for (; !flights_.empty(); flights_.pop_front()) channel.put_back(flights_.front().slice);
  }

  void send(Copier& copier, Slice taken) {
    // Held from here on, so that it is handed back if a post fails.
    const Slice& slice = flights_.emplace_back(Flight{std::move(taken), 0}).slice;
    slots_used_ += slice.packed;
    flying_bytes_ += slice.frame.bytes;
    const u64 count = count_slice(slice.packed);
    const auto [header, from] = bounce_.header(slice.packed, count);
    const Keyed to = peer_bounce_.header(slice.packed, count).keyed;
    std::memcpy(reinterpret_cast<char*>(header), &slice.frame, sizeof(Frame));
    if (!slice.packed) {
      counters.writes += write_fragments(slice);
      queue_->notify(from, to, sizeof(Frame), kDirectSlice);
    } else if (copy_packed(copier, slice, kPack, count); bounce_.ring || peer_bounce_.ring) {
      write_run(bounce_.bytes(count).keyed, peer_bounce_.bytes(count).keyed, slice.frame.bytes);
      queue_->notify(from, to, sizeof(Frame), kPackedSlice);
    } else {  // the bytes follow the header on both sides, and the last write is the notice
      const u64 bytes = Bounce::kHeaderBytes + slice.frame.bytes;
      const u64 before = (bytes - 1) / max_write_ * max_write_;
      write_run(from, to, before);
      queue_->notify(from + before, to + before, bytes - before, kPackedSlice);
      ++counters.writes;
    }
    flights_.back().sent_ns = now_ns();
  }

  void write_run(Keyed from, Keyed to, u64 bytes) {
    for (u64 done = 0; done < bytes; done += max_write_, ++counters.writes)
      queue_->write(from + done, to + done, std::min(bytes - done, max_write_));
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
    flights_.pop_front(), ++landed_;
  }

  Keys pool_, peer_pool_;
  const Bounce peer_bounce_;
  const u64 max_write_;
  std::deque<Flight> flights_;
  u64 landed_ = 0, slots_used_ = 0, flying_bytes_ = 0, window_;
};

class ReceivingPath : public RdmaPath {
 public:
  using RdmaPath::RdmaPath;

 private:
  Wish step(Channel& channel, Copier& copier, std::optional<Slice>) override {
    const auto immediate = queue_->arrival();
    if (immediate) receive(channel, copier, *immediate), ++taken_, queue_->send_empty();
    return {next_look(channel, bool(immediate))};
  }

  u64 taken() const override { return taken_; }

  void receive(Channel& channel, Copier& copier, u32 immediate) {
    const bool packed = immediate == kPackedSlice;
    if (!packed && immediate != kDirectSlice)
      throw WorkerError(kViolated, "the peer sent an unknown immediate");
    const u64 count = count_slice(packed);
    Frame frame;  // a copy, because the peer can still write the original
    std::memcpy(&frame, reinterpret_cast<char*>(bounce_.header(packed, count).address),
                sizeof frame);
    if (packed && frame.bytes > channel.tuning().packed_bytes) {
      throw WorkerError(kViolated, "the peer's frame is too long");
    }
    // Also for an ended job, whose writes must not land after its blocks are reused.
    if ((!packed || bounce_.ring) && copier.device()) copier.device()->flush_rdma_writes();
    auto slice = channel.claim(frame);
    if (!slice) return;
    slice->packed = packed;
    if (packed) copy_packed(copier, *slice, kUnpack, count);
    channel.finish(*slice, *this, copier);
  }

  u64 taken_ = 0;
};

}  // namespace

std::unique_ptr<Path> make_rdma_sending_path(const Channel& channel,
                                             std::shared_ptr<QueuePair> queue, Bounce bounce,
                                             Bounce peer_bounce, std::vector<Span> pool,
                                             std::vector<Span> peer_pool, u32 max_write) {
  return std::make_unique<SendingPath>(channel, std::move(queue), bounce, peer_bounce,
                                       Keys(std::move(pool), "sender's"),
                                       Keys(std::move(peer_pool), "receiver's"), max_write);
}

std::unique_ptr<Path> make_rdma_receiving_path(const Channel& channel,
                                               std::shared_ptr<QueuePair> queue, Bounce bounce) {
  return std::make_unique<ReceivingPath>(channel, std::move(queue), bounce);
}

}  // namespace kvxfer
