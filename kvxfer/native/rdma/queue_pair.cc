#include "rdma/queue_pair.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>

#include <cstring>

#include "doorbell.h"
#include "event_queue.h"

namespace kvxfer {
namespace {

constexpr uint8_t kRetries = 6;  // 7 means for ever
constexpr uint8_t kHopLimit = 64, kRnrTimer = 12;

void check(int error, const char* what) {
  if (!error) return;
  const int code = error > 0 ? error : errno;
  throw WorkerError(kBroken, std::string(what) + ": " + std::generic_category().message(code));
}

template <typename Function>
void find(Function& function, const char* name) {
  static void* const library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
  function = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
  if (!function) throw std::runtime_error(std::string("no loaded libibverbs has ") + name);
}

const verbs::Library& loaded_library() {
  static const verbs::Library library = [] {
    verbs::Library found;
    find(found.get_cq_event, "ibv_get_cq_event");
    find(found.ack_cq_events, "ibv_ack_cq_events");
    find(found.modify_qp, "ibv_modify_qp");
    find(found.wc_status_str, "ibv_wc_status_str");
    return found;
  }();
  return library;
}

template <typename Done>
bool wait_until(QueuePair& queue, double seconds, Done&& done) {
  const i64 deadline = now_ns() + i64(seconds * 1000) * kMillisecond;
  while (!done()) {
    const i64 left = deadline - now_ns();
    if (left <= 0) return false;
    pollfd readable{queue.fd(), POLLIN, 0};
    if (queue.arm()) poll(&readable, 1, left / kMillisecond + 1);
  }
  return true;
}

}  // namespace

QueuePair::QueuePair(u64 qp, u64 library)
    : qp_(reinterpret_cast<verbs::Qp*>(qp)),
      library_(library ? *reinterpret_cast<verbs::Library*>(library) : loaded_library()) {}

QueuePair::Chain::Chain() {
  for (u32 i = 0; i < kLength; ++i) {
    requests[i].next = requests + i + 1;
    requests[i].sg_list = sges + i;
    requests[i].num_sge = 1;
  }
}

void QueuePair::connect(const PeerAddress& peer) {
  verbs::QpAttr attr{};
  attr.port_num = attr.ah_attr.port_num = peer.port;
  attr.pkey_index = peer.pkey_index;
  attr.qp_access_flags = peer.writable ? verbs::kRemoteWrite : 0;
  attr.path_mtu = __builtin_ctz(peer.mtu) - 7;
  attr.dest_qp_num = peer.peer_number;
  attr.rq_psn = peer.peer_psn;
  attr.sq_psn = peer.psn;
  attr.max_rd_atomic = attr.max_dest_rd_atomic = 1;
  attr.min_rnr_timer = kRnrTimer;
  attr.timeout = peer.timeout;
  attr.retry_cnt = attr.rnr_retry = kRetries;
  verbs::AhAttr& address = attr.ah_attr;
  std::memcpy(address.dgid, peer.peer_gid.data(), sizeof address.dgid);
  address.dlid = peer.peer_lid;
  address.sl = peer.service_level;
  address.is_global = peer.routed;
  address.sgid_index = peer.gid_index;
  address.hop_limit = kHopLimit;
  address.traffic_class = peer.traffic_class;

  const auto enter = [&](verbs::State state, int mask, const char* what) {
    attr.qp_state = state;
    check(library_.modify_qp(qp_, &attr, mask), what);
  };
  enter(verbs::kInit, verbs::kInitMask, "cannot set the queue pair up");
  post_receives(kReceiveDepth);
  enter(verbs::kReadyToReceive, verbs::kReadyToReceiveMask, "cannot resolve the peer's address");
  enter(verbs::kReadyToSend, verbs::kReadyToSendMask, "cannot start the queue pair");
}

void QueuePair::post_receives(u32 count) {
  verbs::RecvWr request{}, *bad;
  while (count--) check(qp_->context->post_recv(qp_, &request, &bad), "cannot post a receive");
}

void QueuePair::notify(Keyed from, Keyed to, u32 bytes, u32 immediate, bool signaled) {
  write(from, to, bytes);
  chain_->last().opcode = verbs::kWriteWithImm;
  chain_->last().imm_data = htonl(immediate);
  if (signaled) chain_->last().send_flags = verbs::kSignaled;
  post();
}

void QueuePair::send_empty() {
  write({}, {}, 0);
  chain_->last().opcode = verbs::kSend;
  chain_->last().num_sge = 0;
  post();
}

void QueuePair::post() {
  if (backlog_.empty() && submit(*chain_)) return;
  backlog_.push_back(std::exchange(chain_, std::make_unique<Chain>()));
  poll();
}

// Returns false unless all of it fits, as a full queue would take a part of the chain.
bool QueuePair::submit(Chain& chain) {
  if (posted_ + chain.size - completed_ > kSendDepth) return false;
  posted_ += chain.size;
  verbs::SendWr &last = chain.last(), *bad;
  if (last.send_flags || posted_ - signaled_ >= kSendDepth / 4) {
    last.send_flags = verbs::kSignaled;
    last.wr_id = signaled_ = posted_;
  }
  last.next = nullptr;
  const int error = qp_->context->post_send(qp_, chain.requests, &bad);
  last.next = &last + 1, last.num_sge = 1, last.opcode = verbs::kWrite, last.send_flags = 0;
  chain.size = 0;
  if (error) backlog_.clear(), poll();  // a failed completion says more
  check(error, "cannot post a write");
  return true;
}

bool QueuePair::poll() {
  verbs::Wc done[16];
  const int count = qp_->context->poll_cq(qp_->send_cq, std::size(done), done);
  if (count < 0) throw WorkerError(kBroken, "cannot poll the completion queue");
  for (const verbs::Wc* wc = done; wc < done + count; ++wc) {
    if (wc->status) {
      throw WorkerError(kBroken, std::string("RDMA failed: ") + library_.wc_status_str(wc->status));
    }
    if (wc->opcode & verbs::kReceived) {
      arrivals_.push_back(ntohl(wc->imm_data));
    } else {
      completed_ = wc->wr_id;
    }
  }
  while (!backlog_.empty() && submit(*backlog_.front())) backlog_.pop_front();
  return count;
}

std::optional<u32> QueuePair::arrival() {
  while (arrivals_.empty()) {
    if (!poll()) return std::nullopt;
  }
  const u32 immediate = arrivals_.front();
  arrivals_.pop_front();
  post_receives(1);
  return immediate;
}

bool QueuePair::probe(Span source, Span target, double seconds) {
  notify(source.at(0), target.at(0), source.size, 0, /*signaled=*/true);
  return wait_until(*this, seconds, [&] { return poll(), completed_ == posted_; });
}

bool QueuePair::await_probe(double seconds) {
  return wait_until(*this, seconds, [&] { return arrival().has_value(); });
}

bool QueuePair::arm() {
  verbs::Cq* cq = qp_->send_cq;
  for (pollfd readable{fd(), POLLIN, 0}; ::poll(&readable, 1, 0) > 0;) {
    void* unused;
    check(library_.get_cq_event(cq->channel, &cq, &unused), "the RDMA device is gone");
    library_.ack_cq_events(cq, 1);
  }
  check(qp_->context->req_notify_cq(cq, 0), "cannot arm the completion queue");
  return !poll();  // one that came before the arming raises no event
}

}  // namespace kvxfer
