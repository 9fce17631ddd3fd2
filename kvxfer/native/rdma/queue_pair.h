// Posting to, and waiting on, one RC queue pair. pyverbs creates and destroys it.
#pragma once

#include <array>
#include <deque>
#include <memory>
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
struct PeerAddress {
  u32 port, gid_index, pkey_index, mtu, traffic_class, service_level, timeout, psn;
  bool routed, writable;
  std::array<uint8_t, 16> peer_gid;
  u32 peer_lid, peer_number, peer_psn;
};

// One thread at a time uses it. Failures throw WorkerError(kBroken).
class QueuePair {
 public:
  static constexpr u32 kSendDepth = 1024, kReceiveDepth = 32;

  // `qp` is an `ibv_qp*` of those depths, with one completion queue and its channel for both
  // directions. `library` is a `verbs::Library*`, or 0 for the libibverbs that pyverbs brought in.
  QueuePair(u64 qp, u64 library);
  QueuePair(const QueuePair&) = delete;

  u32 number() const { return qp_->qp_num; }

  // Not left to pyverbs, which would hold the GIL for a second while a dead peer's address
  // resolves.
  void connect(const PeerAddress& peer);
  // The test write of all of `source`, and the wait for it at the peer. False if time runs out.
  bool probe(Span source, Span target, double seconds);
  bool await_probe(double seconds);

  // None of the calls below waits.
  //
  // Joins a chain, which is posted when it is full or a notice follows. If the send queue has no
  // room for it, the chain is kept until `arrival` or `arm` finds some.
  void write(Keyed from, Keyed to, u32 bytes) {
    if (chain_->size == Chain::kLength) post();
    chain_->sges[chain_->size] = {from.iova, bytes, from.key};
    chain_->requests[chain_->size].remote_addr = to.iova;
    chain_->requests[chain_->size++].rkey = to.key;
  }
  // A write that the peer gets as an arrival, once all earlier ones have landed.
  void notify(Keyed from, Keyed to, u32 bytes, u32 immediate, bool signaled = false);
  void send_empty();  // an arrival with nothing in it

  bool backlogged() const { return !backlog_.empty(); }

  // The next arrival's immediate. Its receive is posted again.
  std::optional<u32> arrival();
  // Has the next completion make `fd` readable. Returns false if one has come already.
  bool arm();
  int fd() const { return qp_->send_cq->channel->fd; }

 private:
  struct Chain {
    static constexpr u32 kLength = 64;
    Chain();
    verbs::SendWr& last() { return requests[size - 1]; }

    verbs::SendWr requests[kLength] = {};
    verbs::Sge sges[kLength] = {};
    u32 size = 0;
  };

  void post();
  bool submit(Chain& chain);
  void post_receives(u32 count);
  bool poll();

  verbs::Qp* const qp_;
  const verbs::Library& library_;
  std::unique_ptr<Chain> chain_ = std::make_unique<Chain>();
  std::deque<std::unique_ptr<Chain>> backlog_;
  u64 posted_ = 0, signaled_ = 0, completed_ = 0;  // counts of work requests
  std::deque<u32> arrivals_;
};

}  // namespace kvxfer
