// A verbs provider that completes every request at once, in the thread that posts it. It keeps the
// limits of a real one: the queues' depths, and an event only for an armed completion queue.
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "event_queue.h"
#include "rdma/queue_pair.h"

namespace kvxfer {
namespace {

constexpr int kNoReceivePosted = 13;

struct End : verbs::Qp, verbs::Cq {
  verbs::Context provider{};
  verbs::CompChannel events{&provider, eventfd(0, EFD_CLOEXEC)};
  End* peer;
  StandInWrite write;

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
  std::atomic<int> receives{0};
  bool armed = false;

  ~End() { close(events.fd); }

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
  End& end = *static_cast<End*>(qp);
  for (; request && !end.failed; request = request->next) {
    if (end.posted - end.completed == QueuePair::kSendDepth) return ENOMEM;
    const int status = end.execute(*request);
    end.failed = status;
    if (status || request->send_flags & verbs::kSignaled)
      end.complete(request->wr_id, status, 0, end.posted);
  }
  return 0;
}

int post_recv(verbs::Qp* qp, verbs::RecvWr*, verbs::RecvWr**) {
  return ++static_cast<End*>(qp)->receives > int(QueuePair::kReceiveDepth) ? ENOMEM : 0;
}

int poll_cq(verbs::Cq* cq, int most, verbs::Wc* out) {
  End& end = *static_cast<End*>(cq);
  std::lock_guard lock(end.mutex);
  int count = 0;
  for (; count < most && !end.completions.empty(); ++count, end.completions.pop_front()) {
    out[count] = end.completions.front();
    // A send's completion has its place in the queue where a receive's has the immediate.
    if (out[count].opcode != verbs::kReceived)
      end.completed += u32(out[count].imm_data - end.completed);
  }
  return count;
}

int req_notify_cq(verbs::Cq* cq, int) {
  End& end = *static_cast<End*>(cq);
  std::lock_guard lock(end.mutex);
  end.armed = true;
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

}  // namespace

std::array<std::shared_ptr<QueuePair>, 2> make_stand_ins(StandInWrite write) {
  const auto ends = std::make_shared<std::array<End, 2>>();
  std::array<std::shared_ptr<QueuePair>, 2> queues;
  for (int i = 0; i < 2; ++i) {
    End& end = (*ends)[i];
    end.provider.poll_cq = poll_cq, end.provider.req_notify_cq = req_notify_cq;
    end.provider.post_send = post_send, end.provider.post_recv = post_recv;
    end.Qp::context = end.Cq::context = &end.provider;
    end.send_cq = end.recv_cq = &end;
    end.channel = &end.events;
    end.peer = &(*ends)[1 - i];
    end.write = write;
    queues[i] = std::make_shared<QueuePair>(&end, kLibrary, ends);
    queues[i]->post_receives(QueuePair::kReceiveDepth);
  }
  return queues;
}

}  // namespace kvxfer
