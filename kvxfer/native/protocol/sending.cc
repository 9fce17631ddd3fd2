// The sender's handshake: offer, move what is granted, confirm, and await the acknowledgement.
#include <algorithm>

#include "protocol/handshake.h"

namespace kvxfer {

void SendHandshake::post(TransferState& state, Request request) {
  if (state.over()) return;
  state.all_known |= request.addressed;
  state.request = std::move(request), state.posted_at = now;
  for (PeerTransfer& part : state.parts) advance(part);
  settle(state);
}

void SendHandshake::extend(TransferState& state, SharedTables tables, u32 upto) {
  if (!state.request || state.over()) return;
  state.request->tables = tables, state.request->upto = upto;
  for (PeerTransfer& part : state.parts) {
    if (part.phase == Phase::kDone || !part.channel || !part.attempt) continue;
    if (part.channel->mode == ChannelMode::kPull)
      send(part, Extend{state.id, part.attempt->offer.epoch, upto, tables});
    if (part.access.local) plan(part, tables, part.attempt->peer_tables, upto);
  }
}

void SendHandshake::set_payload(TransferState& state, std::string payload) {
  if (state.over()) return;
  state.payload = std::move(payload);
  for (PeerTransfer& part : state.parts) {
    if (part.phase == Phase::kMoved) moved(part);
  }
}

void SendHandshake::on_record(PeerState& peer, Record& record) {
  if (const auto* ack = std::get_if<Ack>(&record)) {
    on_ack(peer, *ack);
  } else if (const auto* want = std::get_if<Want>(&record)) {
    on_want(peer, *want);
  } else if (const auto* grant = std::get_if<Grant>(&record)) {
    if (PeerTransfer* const part = about(peer, grant->id, grant->epoch)) on_grant(*part, *grant);
  }
}

// A send that has no `to` goes to one receiver for each layer of each decode rank.
void SendHandshake::on_want(PeerState& peer, const Want& want) {
  const Layout& layout = *peer.layout;
  TransferState& state = open(want.id);
  if (state.aborted) return void(notify(Notice::kUnmatched, state, &peer));
  if (state.part_of(peer)) return;
  if (!state.owed) {
    auto& owed = state.owed.emplace();
    for (const Debt& debt : layout.debts) {
      if (debt.turn.takes(state.id)) owed[debt.rank].add(debt.layers);
    }
  }
  Mask layers;
  for (u64 index : layout.assigned(state.id)) layers.add(layout.overlaps[index].layers);
  Mask& owed = (*state.owed)[layout.dst_rank];
  if (layers.any() && ((state.request && state.request->addressed) || !owed.holds(layers)))
    return void(notify(Notice::kUnmatched, state, &peer));
  owed.remove(layers);
  notify(Notice::kNamed, state, &peer).seconds = want.seconds;
  add_peer(state, peer);
  const auto unpaid = [](const auto& rank) { return rank.second.any(); };
  state.all_known |= std::none_of(state.owed->begin(), state.owed->end(), unpaid);
  settle(state);
}

void SendHandshake::advance(PeerTransfer& part) {
  TransferState& state = part.state;
  PeerState& peer = *part.peer;
  if (part.phase != Phase::kWaiting || state.over() || !peer.layout) return;
  Offer offer;
  if ((offer.overlaps = peer.layout->assigned(state.id)).empty()) {
    part.phase = Phase::kDone;
    return settle(state);
  }
  if (!state.request) return;
  const auto& channel = peer.current;
  if (!channel) return void(notify(Notice::kNeedsChannel, state, &peer));
  const Request& request = *state.request;
  const bool pulled = channel->mode == ChannelMode::kPull;
  offer.id = state.id, offer.epoch = ++epochs_, offer.channel = channel->number;
  offer.identity = request.identity, offer.seconds = std::max(state.deadline - now, 0.0);
  if (!peer.layout->by_content) offer.identity.contents.clear();
  // A receiver that pulls reads our confirmation from the slot, unless it must carry more.
  offer.confirms = !pulled || channel->checksum || request.has_payload;
  offer.has_payload = request.has_payload, offer.priority = request.priority;
  if (request.into) offer.layer = request.layer, offer.into = request.into;
  if (pulled) {
    actions.push_back(actions::Subscribe{channel, request.slot, false});
    offer.slot = request.slot, offer.generation = request.generation;
    offer.upto = request.upto, offer.blocks = request.tables;
  }
  send(part, offer);
  part.phase = Phase::kOffered, part.channel = channel;
  part.attempt = Attempt{std::move(offer), now};
  if (pulled && !channel->checksum) {  // our workers have nothing to read
    part.phase = Phase::kMoved;
    moved(part);
  }
}

void SendHandshake::on_grant(PeerTransfer& part, const Grant& grant) {
  if (!part.channel || !part.channel->is_open) return;
  const Request& request = *part.state.request;
  Attempt& attempt = *part.attempt;
  const u32 tokens = request.identity.tokens;
  if (part.phase != Phase::kOffered || grant.skip > tokens)
    throw Breach("the grant is not called for");
  if ((attempt.skip = grant.skip) == tokens) {  // the receiver wants only the payload
    part.phase = Phase::kMoved;
    return moved(part);
  }
  if (part.channel->mode == ChannelMode::kWrite) {
    if (!grant.blocks) throw Breach("the grant names no blocks");
    part.peer->layout->dst.check(*grant.blocks, tokens, grant.skip, tokens);
    attempt.peer_tables = grant.blocks;
  }
  actions.push_back(actions::Subscribe{part.channel, request.slot, true});
  const i64 priority = grant.priority ? grant.priority : request.priority;
  start_job(part, part.channel, request.slot, request.generation, priority);
  plan(part, request.tables, attempt.peer_tables, request.upto);
}

// Says that we held the source up to its last read.
void SendHandshake::moved(PeerTransfer& part) {
  const TransferState& state = part.state;
  const Attempt& attempt = *part.attempt;
  if (!attempt.offer.confirms || (state.request->has_payload && !state.payload)) return;
  part.phase = Phase::kConfirmed;
  Confirm confirm{state.id, attempt.offer.epoch, state.payload, {}};
  if (attempt.job) confirm.checksums = attempt.job->checksums;
  send(part, std::move(confirm));
}

// It names no offer: the receiver may have finished just as the channel broke.
void SendHandshake::on_ack(PeerState& peer, const Ack& ack) {
  TransferState* const state = find(ack.id);
  PeerTransfer* const part = state && !state->aborted ? state->part_of(peer) : nullptr;
  if (!part || !part->attempt || part->phase == Phase::kDone) return;
  if (part->access.any()) throw Breach("the acknowledgement came before the data had left");
  const auto& job = part->attempt->job;
  Result& result = state->result;
  part->phase = Phase::kDone;
  result.nbytes += job ? job->nbytes : ack.nbytes;
  if (part->channel) result.transport = part->channel->transport;
  if (part->channel && part->channel->mode == ChannelMode::kPull) {  // only the receiver saw it
    part->channel->pulled_bytes += ack.nbytes;
    result.waited = part->attempt->offered_at - state->posted_at + ack.waited;
    result.wire_seconds = std::max(result.wire_seconds, ack.wire);
  } else if (job) {
    result.wire_seconds = std::max(result.wire_seconds, job->wire_seconds);
  }
  settle(*state);
}

void SendHandshake::drained(PeerTransfer& part) {
  const bool writes = part.channel && part.channel->mode == ChannelMode::kWrite;
  if (!writes || !part.attempt || part.phase == Phase::kDone) return;
  notify(Notice::kDrained, part.state, part.peer.get()).epoch = part.attempt->offer.epoch;
}

void SendHandshake::on_abort(TransferState& state) {
  if (state.request) actions.push_back(actions::Revoke{state.request->slot});
}

bool SendHandshake::whole(const TransferState& state) const {
  const auto done = [](const PeerTransfer& part) { return part.phase == Phase::kDone; };
  return state.all_known && state.request &&
         std::all_of(state.parts.begin(), state.parts.end(), done);
}

}  // namespace kvxfer
