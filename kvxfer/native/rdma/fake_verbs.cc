// The extension `_fake_verbs`, for benchmarks and tests: a verbs provider with no NIC behind it.
// It completes every request at once, in the thread that posts it. It keeps the limits of a real
// one: the queues' depths, and an event only for an armed completion queue.
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "bindings/bindings.h"
#include "job.h"
#include "rdma/queue_pair.h"

namespace kvxfer {
namespace {

constexpr int kNoReceivePosted = 13;

// Plays the NIC, and returns 0 or a completion's status. Without one, only a write with an
// immediate is copied.
using Write = int (*)(u64 from, u32 local_key, u64 to, u32 remote_key, u32 bytes);

struct Side : verbs::Qp, verbs::Cq {
  verbs::Context provider{};
  verbs::CompChannel events{&provider, eventfd(0, EFD_CLOEXEC)};
  Side* peer;
  Write write;

  // Its own thread's. Requests are copied to a ring, as a provider does for its NIC.
  struct alignas(64) Entry {
    verbs::Sge from;
    u64 to;
    u32 key, opcode;
  } ring[QueuePair::kSendDepth];
  u64 posted = 0, completed = 0;
  bool failed = false;

  std::mutex mutex;
  std::deque<verbs::Wc> completions;
  std::atomic<int> receives{QueuePair::kReceiveDepth};
  bool armed = false;

  ~Side() { close(events.fd); }

  void complete(u64 id, int status, int opcode, u32 immediate) {
    std::unique_lock lock(mutex);
    completions.push_back({id, status, opcode, 0, 0, immediate, {}});
    const bool wake = std::exchange(armed, false);
    lock.unlock();
    if (wake) eventfd_write(events.fd, 1);
  }

  int execute(const verbs::SendWr& request) {
    const verbs::Sge from = request.num_sge ? *request.sg_list : verbs::Sge{};
    ring[posted++ % QueuePair::kSendDepth] = {from, request.remote_addr, request.rkey,
                                              u32(request.opcode)};
    if (write && from.length) {
      if (int status = write(from.addr, from.lkey, request.remote_addr, request.rkey, from.length))
        return status;
    } else if (request.opcode == verbs::kWriteWithImm) {
      std::memcpy(reinterpret_cast<void*>(request.remote_addr), reinterpret_cast<void*>(from.addr),
                  from.length);
    }
    if (request.opcode == verbs::kWrite) return 0;
    if (peer->receives-- <= 0) return kNoReceivePosted;
    peer->complete(0, 0, verbs::kReceived, request.imm_data);
    return 0;
  }
};

int post_send(verbs::Qp* qp, verbs::SendWr* request, verbs::SendWr**) {
  Side& side = *static_cast<Side*>(qp);
  for (; request && !side.failed; request = request->next) {
    if (side.posted - side.completed == QueuePair::kSendDepth) return ENOMEM;
    const int status = side.execute(*request);
    side.failed = status;
    if (status || request->send_flags & verbs::kSignaled)
      side.complete(request->wr_id, status, 0, side.posted);
  }
  return 0;
}

int post_recv(verbs::Qp* qp, verbs::RecvWr*, verbs::RecvWr**) {
  return ++static_cast<Side*>(qp)->receives > int(QueuePair::kReceiveDepth) ? ENOMEM : 0;
}

int poll_cq(verbs::Cq* cq, int most, verbs::Wc* out) {
  Side& side = *static_cast<Side*>(cq);
  std::lock_guard lock(side.mutex);
  int count = 0;
  for (; count < most && !side.completions.empty(); ++count, side.completions.pop_front()) {
    out[count] = side.completions.front();
    // A send's completion has its place in the queue where a receive's has the immediate.
    if (out[count].opcode != verbs::kReceived)
      side.completed += u32(out[count].imm_data - side.completed);
  }
  return count;
}

int req_notify_cq(verbs::Cq* cq, int) {
  Side& side = *static_cast<Side*>(cq);
  std::lock_guard lock(side.mutex);
  side.armed = true;
  return 0;
}

const verbs::Library kLibrary{
    [](verbs::CompChannel* events, verbs::Cq**, void**) {
      eventfd_t count;
      return eventfd_read(events->fd, &count);
    },
    [](verbs::Cq*, unsigned) {}, [](verbs::Qp*, verbs::QpAttr*, int) { return ENOTSUP; },
    [](int status) {
      return status == kNoReceivePosted ? "no receive was posted" : "the write was refused";
    }};

// For a benchmark of packing. Key 0 is the host's side of a bounce buffer, where a header is first.
int copy_headers(u64 from, u32 key, u64 to, u32, u32) {
  if (!key) std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), sizeof(Frame));
  return 0;
}

// Two queue pairs, connected to each other, with all their receives posted.
struct Cable {
  Side sides[2];

  explicit Cable(u64 write) {
    for (Side& side : sides) {
      side.provider.poll_cq = poll_cq, side.provider.req_notify_cq = req_notify_cq;
      side.provider.post_send = post_send, side.provider.post_recv = post_recv;
      side.Qp::context = side.Cq::context = &side.provider;
      side.send_cq = side.recv_cq = &side;
      side.channel = &side.events;
      side.peer = &sides[&side == sides];
      side.write = reinterpret_cast<Write>(write);
    }
  }
  u64 ibv_qp(bool sending) { return u64(static_cast<verbs::Qp*>(&sides[sending])); }
};

}  // namespace

NB_MODULE(_fake_verbs, m) {
  m.attr("LIBRARY") = u64(&kLibrary);
  m.attr("HEADERS_ONLY") = u64(&copy_headers);
  nb::class_<Cable>(m, "Cable")
      .def(nb::init<u64>(), "write"_a)
      .def("ibv_qp", &Cable::ibv_qp, "sending"_a);
}

}  // namespace kvxfer
