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
    queue.sleep(left / kMillisecond + 1);
  }
  return true;
}

}  // namespace

QueuePair::QueuePair(u64 qp, u64 library)
    : qp_(reinterpret_cast<verbs::Qp*>(qp)),
      library_(library ? *reinterpret_cast<verbs::Library*>(library) : loaded_library()),
      interrupt_fd_(eventfd(0, EFD_CLOEXEC)) {
  if (interrupt_fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  for (u32 i = 0; i < kChain; ++i) {
    chain_[i].next = chain_ + i + 1;
    chain_[i].sg_list = sges_ + i;
    chain_[i].num_sge = 1;
  }
}

QueuePair::~QueuePair() { close(interrupt_fd_); }

void QueuePair::connect(const Path& path) {
  verbs::QpAttr attr{};
  attr.port_num = attr.ah_attr.port_num = path.port;
  attr.qp_access_flags = path.writable ? verbs::kRemoteWrite : 0;
  attr.path_mtu = __builtin_ctz(path.mtu) - 7;
  attr.dest_qp_num = path.peer_number;
  attr.rq_psn = path.peer_psn;
  attr.sq_psn = path.psn;
  attr.max_rd_atomic = attr.max_dest_rd_atomic = 1;
  attr.min_rnr_timer = kRnrTimer;
  attr.timeout = path.timeout;
  attr.retry_cnt = attr.rnr_retry = kRetries;
  verbs::AhAttr& address = attr.ah_attr;
  std::memcpy(address.dgid, path.peer_gid.data(), sizeof address.dgid);
  address.dlid = path.peer_lid;
  address.sl = path.service_level;
  address.is_global = path.routed;
  address.sgid_index = path.gid_index;
  address.hop_limit = kHopLimit;
  address.traffic_class = path.traffic_class;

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
  chain_[chained_ - 1].opcode = verbs::kWriteWithImm;
  chain_[chained_ - 1].imm_data = htonl(immediate);
  post(signaled);
}

void QueuePair::send_empty() {
  write({}, {}, 0);
  chain_[chained_ - 1].opcode = verbs::kSend;
  chain_[chained_ - 1].num_sge = 0;
  post();
}

void QueuePair::post(bool signaled) {
  // A full queue would take a part of the chain, so wait until all of it fits.
  while (posted_ + chained_ - completed_ > kSendDepth) {
    if (!poll()) sleep();
  }
  posted_ += chained_;
  verbs::SendWr &last = chain_[chained_ - 1], *bad;
  if (signaled || posted_ - signaled_ >= kSendDepth / 4) {
    last.send_flags = verbs::kSignaled;
    last.wr_id = signaled_ = posted_;
  }
  last.next = nullptr;
  const int error = qp_->context->post_send(qp_, chain_, &bad);
  last.next = &last + 1, last.num_sge = 1, last.opcode = verbs::kWrite, last.send_flags = 0;
  chained_ = 0;
  if (error) poll();  // a failed completion says more
  check(error, "cannot post a write");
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

void QueuePair::sleep(int limit_ms) {
  verbs::Cq* cq = qp_->send_cq;
  check(qp_->context->req_notify_cq(cq, 0), "cannot arm the completion queue");
  if (poll()) return;  // it came before the arming, and so will raise no event
  pollfd fds[] = {{cq->channel->fd, POLLIN, 0}, {interrupt_fd_, POLLIN, 0}};
  if (::poll(fds, 2, limit_ms) <= 0) return;
  if (fds[1].revents) throw WorkerError(kBroken, "interrupted");
  void* unused;
  check(library_.get_cq_event(cq->channel, &cq, &unused), "the RDMA device is gone");
  library_.ack_cq_events(cq, 1);
}

void QueuePair::interrupt() { eventfd_write(interrupt_fd_, 1); }

}  // namespace kvxfer
