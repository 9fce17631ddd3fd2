// A transfer's way to success: want, offer, grant, move, confirm, acknowledge.
#pragma once

#include <deque>

#include "protocol/outputs.h"

namespace kvxfer {

// It holds each transfer's phases and access, and has no thread, clock or I/O. It knows nothing of
// admission, expiry, retries or fencing: where one of those is needed, it leaves a notice.
//
// Each public call is one input. Python reads the notices late, so it may give an input for a
// transfer that has ended meanwhile. That does nothing.
class Handshake {
 public:
  virtual ~Handshake() = default;

  double now = 0;
  std::deque<Action> actions;
  std::vector<Notice> notices;

  size_t size() const { return transfers_.size(); }
  std::shared_ptr<PeerState> new_peer(std::string address);
  TransferState* find(const std::string& id);
  // An id's state, which is new unless the id is in flight.
  TransferState& open(const std::string& id);
  // Gives a peer a part in the transfer. Returns false if it has one.
  bool join(TransferState& state, PeerState& peer);
  // `join`, and take the part's first step if it can be taken.
  void add_peer(TransferState& state, PeerState& peer);
  void set_deadline(TransferState& state, double seconds) { state.deadline = now + seconds; }
  virtual void post(TransferState& state, Request request) = 0;

  void connect(PeerState& peer, std::shared_ptr<const Layout> layout);
  void add_channel(PeerState& peer, std::shared_ptr<ChannelState> channel, bool current);
  // No job starts on it from here on.
  void close_channel(PeerState& peer, ChannelState& channel);
  // Returns the transfers that it has interrupted. Each awaits `add_peer` or `abort`.
  std::vector<std::shared_ptr<TransferState>> channel_closed(PeerState& peer,
                                                             ChannelState& channel);

  // Returns false unless the message is a record, from a peer that fits. Throws Breach or
  // msgpack::Malformed, and the connection must then end.
  bool receive(PeerState& peer, const msgpack::Fields& message);
  // We could not start or plan a job. `job_ended` must follow, even if it never began.
  void job_failed(ChannelState& channel, u64 epoch, Failure failure);
  // If not `moved`, it was stopped or its source revoked, and a `fail` says why.
  void job_ended(ChannelState& channel, u64 epoch, JobResult job, bool moved);

  // Confirms and acknowledges nothing more. Returns false if it had ended or was aborted.
  bool abort(TransferState& state);
  void fail(TransferState& state, Failure failure);  // `abort`, with a notice

 protected:
  PeerTransfer& part_for(TransferState& state, PeerState& peer);
  // The part whose current offer a record names, unless the record is stale.
  PeerTransfer* about(PeerState& peer, const std::string& id, u64 epoch);
  Notice& notify(Notice::Kind kind, TransferState& state, const PeerState* peer = nullptr);
  void send(PeerTransfer& part, Record record);
  void start_job(PeerTransfer& part, std::shared_ptr<ChannelState> channel, u32 slot,
                 u64 generation, i64 priority);
  // Gives the job the segments up to a token. A side that it cannot reach has no tables.
  void plan(PeerTransfer& part, SharedTables src, SharedTables dst, u32 upto);
  void settle(TransferState& state);  // ends it, if it may end

  virtual void on_record(PeerState& peer, Record& record) = 0;
  // These take a part's first step, and the step after kMoved, if all that it needs is there.
  virtual void advance(PeerTransfer& part) = 0;
  virtual void moved(PeerTransfer& part) = 0;
  virtual void drained(PeerTransfer&) {}  // our workers have let go of an aborted transfer's part
  virtual void on_abort(TransferState&) {}
  virtual Phase retry_phase() const = 0;
  virtual bool whole(const TransferState& state) const = 0;

 private:
  void advance_all(PeerState& peer);

  std::unordered_map<std::string, std::shared_ptr<TransferState>> transfers_;
  u64 serials_ = 0;
};

class SendHandshake : public Handshake {
 public:
  void post(TransferState& state, Request request) override;
  void extend(TransferState& state, SharedTables tables, u32 upto);
  void set_payload(TransferState& state, std::string payload);

 private:
  void on_record(PeerState& peer, Record& record) override;
  void on_want(PeerState& peer, const Want& want);
  void on_grant(PeerTransfer& part, const Grant& grant);
  void on_ack(PeerState& peer, const Ack& ack);
  void advance(PeerTransfer& part) override;
  void moved(PeerTransfer& part) override;
  void drained(PeerTransfer& part) override;
  void on_abort(TransferState& state) override;
  Phase retry_phase() const override { return Phase::kWaiting; }
  bool whole(const TransferState& state) const override;

  u64 epochs_ = 0;
};

class ReceiveHandshake : public Handshake {
 public:
  // `everything`: the (layer, head) pairs that a receive must have filled.
  explicit ReceiveHandshake(Mask everything) : everything_(std::move(everything)) {}

  void post(TransferState& state, Request request) override;
  // Takes `post` back, unless an offer has come.
  bool withdraw(TransferState& state);
  // For the request that has this `ending`, which may have been withdrawn.
  void gate_passed(TransferState& state, const Ending& ending);
  // The sender of an aborted transfer says that its NIC writes no more.
  void writer_stopped(TransferState& state, PeerState& peer, u64 epoch);

 private:
  void on_record(PeerState& peer, Record& record) override;
  void on_offer(PeerState& peer, Offer& offer);
  void on_extend(PeerTransfer& part, const Extend& extend);
  bool matches(TransferState& state, const Offer& offer);  // or fails it
  void advance(PeerTransfer& part) override;
  void skip_all(PeerTransfer& part, std::shared_ptr<ChannelState> channel);
  void moved(PeerTransfer& part) override;
  void acknowledge(PeerTransfer& part, u64 nbytes, double wire_seconds);
  // Only a new offer can name a channel that is open.
  Phase retry_phase() const override { return Phase::kOffered; }
  bool whole(const TransferState& state) const override;

  const Mask everything_;
};

}  // namespace kvxfer
