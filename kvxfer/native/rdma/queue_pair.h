// Posting to, and waiting on, one RC queue pair. pyverbs creates and destroys it.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "rdma/verbs.h"

namespace kvxfer {

// Registered memory as a NIC addresses it.
struct Keyed {
  u64 iova;
  u32 key;

  Keyed operator+(u64 offset) const { return {iova + offset, key}; }
};

// A registered range. `address` is the one that the CPU, or a layout map's plane, uses; a NIC
// knows it as `iova`. `key` is the remote key of memory that a peer writes, otherwise the local
// one.
struct Span {
  u64 address, size, iova;
  u32 key;

  Keyed at(u64 offset) const { return {iova + offset, key}; }
};

// How to reach the peer's queue pair.
struct Path {
  u32 port, gid_index, mtu, traffic_class, service_level, timeout, psn;
  bool routed, writable;
  std::array<uint8_t, 16> peer_gid;
  u32 peer_lid, peer_number, peer_psn;
};

// One thread at a time uses it, but for `interrupt`. Failures throw WorkerError(kBroken).
class QueuePair {
 public:
  static constexpr u32 kSendDepth = 1024, kReceiveDepth = 32;

  // `qp` is an `ibv_qp*` of those depths, with one completion queue and its channel for both
  // directions. `library` is a `verbs::Library*`, or 0 for the libibverbs that pyverbs brought in.
  QueuePair(u64 qp, u64 library);
  ~QueuePair();
  QueuePair(const QueuePair&) = delete;

  u32 number() const { return qp_->qp_num; }

  // Not left to pyverbs, which would hold the GIL for a second while a dead peer's address
  // resolves.
  void connect(const Path& path);
  // The test write of all of `source`, and the wait for it at the peer. False if time runs out.
  bool probe(Span source, Span target, double seconds);
  bool await_probe(double seconds);

  // Joins a chain, which is posted when it is full or a notice follows.
  void write(Keyed from, Keyed to, u32 bytes) {
    if (chained_ == kChain) post();
    sges_[chained_] = {from.iova, bytes, from.key};
    chain_[chained_].remote_addr = to.iova;
    chain_[chained_++].rkey = to.key;
  }
  // A write that the peer gets as an arrival, once all earlier ones have landed.
  void notify(Keyed from, Keyed to, u32 bytes, u32 immediate, bool signaled = false);
  void send_empty();  // an arrival with nothing in it

  // The next arrival's immediate. Its receive is posted again. Never waits.
  std::optional<u32> arrival();
  // Returns once there may be a completion, or after `limit_ms` unless that is -1.
  void sleep(int limit_ms = -1);
  void interrupt();  // makes every `sleep` throw

 private:
  static constexpr u32 kChain = 64;

  void post(bool signaled = false);
  void post_receives(u32 count);
  bool poll();

  verbs::Qp* const qp_;
  const verbs::Library& library_;
  const int interrupt_fd_;
  verbs::SendWr chain_[kChain] = {};
  verbs::Sge sges_[kChain] = {};
  u32 chained_ = 0;
  u64 posted_ = 0, signaled_ = 0, completed_ = 0;  // counts of work requests
  std::deque<u32> arrivals_;
};

}  // namespace kvxfer
