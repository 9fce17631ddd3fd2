#include "dispatcher.h"

#include "channel.h"
#include "ending.h"

namespace kvxfer {
namespace {

constexpr size_t kMostUrgentNotices = 4096;

Failure own_failure(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error)) return {Failure::kNoMemory};
  return {Failure::kInternal, error.what()};
}

}  // namespace

void Dispatcher::wire(Wiring wiring) {
  wiring_ = std::move(wiring);
  std::lock_guard lock(mutex());
  wiring_->messenger->congested = [weak = weak_from_this()] {
    const auto self = weak.lock();
    return self && self->urgent_ > kMostUrgentNotices;
  };
}

void Dispatcher::post(TransferState& state, Request request) {
  std::lock_guard lock(mutex());
  give([&](Handshake& handshake) { handshake.post(state, std::move(request)); });
  if (wiring_ && !state.ended) wiring_->messenger->stay_awake();
}

void Dispatcher::attach(PeerState& peer, Link& link) {
  std::lock_guard lock(mutex());
  peer.link = link.weak_from_this();
  link.on_message = [weak = weak_from_this(), peer = peer.shared_from_this()](const auto& message) {
    const auto self = weak.lock();
    const auto input = [&](Handshake& handshake) { return handshake.receive(*peer, message); };
    if (!self || !self->give(input)) return false;
    self->wiring_->messenger->stay_awake();
    return true;
  };
}

std::vector<Notice> Dispatcher::take_notices() {
  std::lock_guard lock(mutex());
  announced_ = urgent_ = 0, has_notices_ = false;
  return std::exchange(handshake_->notices, {});
}

// An action may give an input, which then carries out the rest.
void Dispatcher::carry_out() {
  // Before an acknowledgement leaves, so that whoever hears of it finds our side ended too.
  if (!handshake_->notices.empty()) has_notices_ = true;
  for (auto& actions = handshake_->actions; wiring_ && !actions.empty();) {
    Action action = std::move(actions.front());
    actions.pop_front();
    std::visit([this](auto& each) { run(each); }, action);
  }
  announce();
}

// A caller that waits or polls finishes its own success, so that wakes no other Python thread.
void Dispatcher::announce() {
  for (const auto& notices = handshake_->notices; announced_ < notices.size(); ++announced_) {
    has_notices_ = true;  // also for one that an action has left
    const Notice& notice = notices[announced_];
    const auto& request = notice.state->request;
    const bool ends_call = notice.kind == Notice::kEnded && request;
    if (ends_call && !request->ending->set() && !notice.state->aborted) continue;
    ++urgent_;
    if (wiring_) wiring_->messenger->alert();
  }
}

void Dispatcher::run(actions::Send& send) {
  const auto link = send.peer->link.lock();
  try {
    if (link) link->send(write_record(send.record));
  } catch (const std::bad_alloc&) {
    TransferState* const state = handshake_->find(id_of(send.record));
    if (state) handshake_->fail(*state, {Failure::kNoMemory});
  }
}

void Dispatcher::run(actions::StartJob& start) {
  ChannelState& channel = *start.channel;
  if (!channel.is_open) return;
  const auto ended = [weak = weak_from_this(), channel = start.channel](Job& job, bool moved) {
    const auto self = weak.lock();
    if (!self) return;
    JobResult result = self->result_of(*channel, job);
    self->give([&](Handshake& handshake) {
      handshake.job_ended(*channel, job.epoch, std::move(result), moved);
    });
  };
  try {
    const auto part = channel.jobs.find(start.epoch);
    if (part != channel.jobs.end()) part->second->state.request->ending->stir();
    channel.channel->start(start.epoch, start.totals, start.slot, start.generation, start.layer,
                           start.priority, ended);
  } catch (const std::exception& error) {
    handshake_->job_failed(channel, start.epoch, own_failure(error));
    handshake_->job_ended(channel, start.epoch, {}, false);
  }
}

void Dispatcher::run(actions::AddSegments& more) {
  ChannelState& channel = *more.channel;
  if (!channel.is_open || !channel.jobs.count(more.epoch)) return;
  try {
    const std::vector<Segment> segments = more.plan();
    // A caller's thread has the GIL, which a copy would keep from the next call.
    const bool may_copy = wiring_->messenger->is_this_thread();
    channel.channel->append(more.epoch, more.overlap, segments.data(), segments.size(), may_copy);
  } catch (const std::exception& error) {
    handshake_->job_failed(channel, more.epoch, own_failure(error));
    // Before a grant leaves, or the sender's frames would seem to lie outside it.
    actions::StopJob stop{more.channel, more.epoch};
    run(stop);
  }
}

void Dispatcher::run(actions::StopJob& stop) {
  ChannelState& channel = *stop.channel;
  if (const auto job = channel.is_open ? channel.channel->cancel(stop.epoch) : nullptr)
    handshake_->job_ended(channel, stop.epoch, result_of(channel, *job), false);
}

void Dispatcher::run(actions::Subscribe& subscribe) {
  const u32 doorbell = subscribe.own ? wiring_->own_doorbell : subscribe.channel->peer_doorbell;
  wiring_->table->subscribe(subscribe.slot, doorbell);
}

void Dispatcher::run(actions::Revoke& revoke) { wiring_->table->revoke(revoke.slot); }

JobResult Dispatcher::result_of(const ChannelState& channel, const Job& job) const {
  JobResult result{u64(job.bytes), job.wire_ns * 1e-9, {}, {}};
  for (const Progress& layer : job.layers) {
    if (channel.checksum) result.checksums.push_back(layer.checksum);
    if (wiring_->trace) result.spans.emplace_back(layer.started_ns * 1e-9, layer.ended_ns * 1e-9);
  }
  return result;
}

}  // namespace kvxfer
