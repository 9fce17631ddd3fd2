// What the handshake asks for: actions at once, and Python's notice when it has time.
#pragma once

#include "protocol/state.h"

namespace kvxfer {

// A channel that has begun to close is given no more of these: its closing ends its jobs.
namespace actions {

struct Send {
  std::shared_ptr<PeerState> peer;
  Record record;
};

// Let the channel's workers move an attempt's segments. Answer: `job_ended`.
struct StartJob {
  std::shared_ptr<ChannelState> channel;
  u64 epoch;
  std::vector<u32> totals;  // how many segments each overlap will have
  u32 slot;
  u64 generation;
  int layer;  // the index of the only layer that moves, or -1
  i64 priority;
};

// They are planned after `StartJob`, so that a worker wakes meanwhile.
struct AddSegments {
  std::shared_ptr<ChannelState> channel;
  u64 epoch;
  u32 overlap;
  std::shared_ptr<const Layout> layout;
  Tokens tokens;
  SharedTables src, dst;
  u32 after, upto;

  std::vector<Segment> plan() const {
    return layout->overlaps[overlap].plan(tokens, src.get(), dst.get(), after, upto);
  }
};

// Answer: `job_ended`, unless the channel closes first.
struct StopJob {
  std::shared_ptr<ChannelState> channel;
  u64 epoch;
};

// Let a slot's progress ring a doorbell: our own workers', or that of a peer that pulls.
struct Subscribe {
  std::shared_ptr<ChannelState> channel;
  u32 slot;
  bool own;
};

// Change a slot's generation, so that no later read of the source counts.
struct Revoke {
  u32 slot;
};

}  // namespace actions

using Action = std::variant<actions::Send, actions::StartJob, actions::AddSegments,
                            actions::StopJob, actions::Subscribe, actions::Revoke>;

// Why the handshake has aborted a transfer. Python has the words for each.
struct Failure {
  enum Cause { kMismatch, kChecksum, kProtocol, kNoMemory, kInternal } cause;
  std::string text{};         // for kProtocol and kInternal
  u32 layer = 0;              // for kChecksum
  Identity sent{}, wanted{};  // for kMismatch
};

struct Notice {
  enum Kind {
    kEnded,         // it has succeeded or was aborted, and nothing can touch its blocks
    kFailed,        // the handshake has aborted it by itself, for `failure`
    kNamed,         // `peer` wants it, or offers it before `expect`, and waits for `seconds`
    kUnmatched,     // `peer` was left out: the transfer is aborted, or another peer has its part
    kNeedsChannel,  // for `peer`
    kDrained,       // it is aborted, and no write of offer `epoch` is left on the way to `peer`
  } kind;
  std::shared_ptr<TransferState> state;
  u64 peer = 0;
  double seconds = 0;
  u64 epoch = 0;
  std::shared_ptr<Failure> failure{};
  std::shared_ptr<Offer> offer{};  // a receiver's first
};

}  // namespace kvxfer
