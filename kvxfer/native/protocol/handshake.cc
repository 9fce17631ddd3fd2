// What the sender's handshake and the receiver's do alike: jobs, aborting and ending.
#include "protocol/handshake.h"

#include <algorithm>

namespace kvxfer {

std::shared_ptr<PeerState> Handshake::new_peer(std::string address) {
  auto peer = std::make_shared<PeerState>();
  peer->key = ++serials_, peer->address = std::move(address);
  return peer;
}

TransferState* Handshake::find(const std::string& id) {
  const auto found = transfers_.find(id);
  return found == transfers_.end() ? nullptr : found->second.get();
}

TransferState& Handshake::open(const std::string& id) {
  if (TransferState* const known = find(id)) return *known;
  auto state = std::make_shared<TransferState>();
  state->id = id, state->serial = ++serials_;
  return *(transfers_[id] = std::move(state));
}

PeerTransfer& Handshake::part_for(TransferState& state, PeerState& peer) {
  if (PeerTransfer* const part = state.part_of(peer)) return *part;
  PeerTransfer& part = state.parts.emplace_back(PeerTransfer{state, peer.shared_from_this()});
  return *(peer.parts[state.serial] = &part);
}

bool Handshake::join(TransferState& state, PeerState& peer) {
  if (state.ended || state.part_of(peer)) return false;
  part_for(state, peer);
  return true;
}

void Handshake::add_peer(TransferState& state, PeerState& peer) {
  if (!state.ended) advance(part_for(state, peer));
}

void Handshake::advance_all(PeerState& peer) {
  // A step may end its own transfer, but no other.
  for (auto next = peer.parts.begin(); next != peer.parts.end();) advance(*next++->second);
}

void Handshake::connect(PeerState& peer, std::shared_ptr<const Layout> layout) {
  peer.layout = std::move(layout);
  advance_all(peer);
}

void Handshake::add_channel(PeerState& peer, std::shared_ptr<ChannelState> channel, bool current) {
  if (current) peer.current = channel;
  peer.channels[channel->number] = channel;
  advance_all(peer);
}

void Handshake::close_channel(PeerState& peer, ChannelState& channel) {
  channel.is_open = false;
  if (peer.current.get() == &channel) peer.current.reset();
  peer.channels.erase(u64(channel.number));
}

std::vector<std::shared_ptr<TransferState>> Handshake::channel_closed(PeerState& peer,
                                                                      ChannelState& channel) {
  std::vector<std::shared_ptr<TransferState>> interrupted;
  channel.jobs.clear();
  for (auto next = peer.parts.begin(); next != peer.parts.end();) {
    PeerTransfer& part = *next++->second;
    if (part.channel.get() != &channel) continue;
    part.access = {}, part.channel.reset();
    if (part.phase == Phase::kDone || part.state.aborted) {
      settle(part.state);
    } else {
      part.phase = retry_phase();
      interrupted.push_back(part.state.shared_from_this());
    }
  }
  return interrupted;
}

bool Handshake::receive(PeerState& peer, const msgpack::Fields& message) {
  if (!peer.layout) return false;
  std::optional<Record> record;
  try {
    record = read_record(message);
  } catch (const std::bad_alloc&) {  // block tables may be large, and their transfer alone fails
    TransferState& state = open(std::string(message["id"].text()));
    if (join(state, peer)) notify(Notice::kNamed, state, &peer);
    return fail(state, {Failure::kNoMemory}), true;
  }
  if (record) on_record(peer, *record);
  return bool(record);
}

void Handshake::job_failed(ChannelState& channel, u64 epoch, Failure failure) {
  const auto found = channel.jobs.find(epoch);
  if (found != channel.jobs.end()) fail(found->second->state, std::move(failure));
}

void Handshake::job_ended(ChannelState& channel, u64 epoch, JobResult job, bool all_moved) {
  const auto found = channel.jobs.extract(epoch);
  if (!found) return;
  PeerTransfer& part = *found.mapped();
  part.access = {false, part.access.remote && !all_moved};
  const bool current = part.attempt && part.attempt->offer.epoch == epoch;
  if (current) part.attempt->job = std::move(job);
  if (part.state.aborted) {
    drained(part);
  } else if (all_moved && current) {
    part.phase = Phase::kMoved;
    moved(part);
  }
  settle(part.state);
}

bool Handshake::abort(TransferState& state) {
  if (state.over()) return false;
  state.aborted = true;
  on_abort(state);
  for (PeerTransfer& part : state.parts) {
    if (part.access.local && part.channel) {
      actions.push_back(actions::StopJob{part.channel, part.job_epoch});
    } else {
      drained(part);
    }
  }
  settle(state);
  return true;
}

void Handshake::fail(TransferState& state, Failure failure) {
  if (state.over()) return;
  notify(Notice::kFailed, state).failure = std::make_shared<Failure>(std::move(failure));
  abort(state);
}

PeerTransfer* Handshake::about(PeerState& peer, const std::string& id, u64 epoch) {
  const TransferState* const state = find(id);
  PeerTransfer* const part = state && !state->aborted ? state->part_of(peer) : nullptr;
  const bool going = part && part->attempt && part->phase != Phase::kDone;
  return going && part->attempt->offer.epoch == epoch ? part : nullptr;
}

Notice& Handshake::notify(Notice::Kind kind, TransferState& state, const PeerState* peer) {
  return notices.emplace_back(Notice{kind, state.shared_from_this(), peer ? peer->key : 0});
}

void Handshake::send(PeerTransfer& part, Record record) {
  actions.push_back(actions::Send{part.peer, std::move(record)});
}

void Handshake::start_job(PeerTransfer& part, std::shared_ptr<ChannelState> channel, u32 slot,
                          u64 generation, i64 priority) {
  TransferState& state = part.state;
  const Offer& offer = part.attempt->offer;
  const Layout& layout = *part.peer->layout;
  std::vector<u32> totals(layout.overlaps.size());
  for (u64 index : offer.overlaps) {
    const Overlap& overlap = layout.overlaps[index];
    totals[index] =
        overlap.count_segments(overlap.moved(offer.identity.tokens, part.attempt->skip));
  }
  const auto& layers = layout.layers;
  const auto& layer = state.request->layer;
  const int only = layer ? std::find(layers.begin(), layers.end(), *layer) - layers.begin() : -1;
  actions.push_back(
      actions::StartJob{channel, offer.epoch, std::move(totals), slot, generation, only, priority});
  part.phase = Phase::kGranted, part.access = {true, false};
  part.channel = channel, part.job_epoch = offer.epoch, part.priority = priority;
  channel->jobs[offer.epoch] = &part;
  state.result.transport = channel->transport, state.result.waited = now - state.posted_at;
}

void Handshake::plan(PeerTransfer& part, SharedTables src, SharedTables dst, u32 upto) {
  Attempt& attempt = *part.attempt;
  const auto& layout = part.peer->layout;
  for (u64 index : attempt.offer.overlaps) {
    const Tokens tokens =
        layout->overlaps[index].moved(attempt.offer.identity.tokens, attempt.skip);
    actions.push_back(actions::AddSegments{part.channel, attempt.offer.epoch, u32(index), layout,
                                           tokens, src, dst, attempt.planned, upto});
  }
  attempt.planned = upto;
}

void Handshake::settle(TransferState& state) {
  const auto accessed = [](const PeerTransfer& part) { return part.access.any(); };
  if (state.ended || !(state.aborted || whole(state))) return;
  if (std::any_of(state.parts.begin(), state.parts.end(), accessed)) return;
  notify(Notice::kEnded, state);  // which keeps it alive
  state.ended = true, state.result.ended_at = now;
  transfers_.erase(state.id);
  for (PeerTransfer& part : state.parts) {
    part.peer->parts.erase(state.serial);
    if (!part.attempt || !part.attempt->job) continue;
    const auto& spans = part.attempt->job->spans;
    for (size_t i = 0; i < spans.size(); ++i) {
      const auto [start, end] = spans[i];
      if (end) state.result.spans.emplace_back(part.peer->layout->layers[i], start, end);
    }
  }
}

}  // namespace kvxfer
