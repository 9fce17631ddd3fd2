// The receiver's handshake: match offers to requests, grant, check, and acknowledge.
#include <algorithm>

#include "protocol/handshake.h"

namespace kvxfer {

void ReceiveHandshake::post(TransferState& state, Request request) {
  if (state.over()) return;
  request.gated &= request.skip < request.identity.tokens;
  state.identity = request.identity;
  state.request = std::move(request), state.posted_at = now;
  for (PeerTransfer& part : state.parts) {
    if (part.attempt && !matches(state, part.attempt->offer)) return;
  }
  for (PeerTransfer& part : state.parts) advance(part);
}

bool ReceiveHandshake::withdraw(TransferState& state) {
  if (state.offered.begun().any() || state.over()) return false;
  state.request.reset(), state.identity.reset();
  return true;
}

void ReceiveHandshake::gate_passed(TransferState& state, const Ending& ending) {
  if (!state.request || state.request->ending.get() != &ending) return;
  state.request->gated = false;
  for (PeerTransfer& part : state.parts) advance(part);
}

void ReceiveHandshake::writer_stopped(TransferState& state, PeerState& peer, u64 epoch) {
  PeerTransfer* const part = state.part_of(peer);
  if (!state.aborted || !part || part->job_epoch != epoch) return;
  part->access.remote = false;
  settle(state);
}

void ReceiveHandshake::on_record(PeerState& peer, Record& record) {
  if (auto* offer = std::get_if<Offer>(&record)) {
    on_offer(peer, *offer);
  } else if (auto* confirm = std::get_if<Confirm>(&record)) {
    PeerTransfer* const part = about(peer, confirm->id, confirm->epoch);
    if (!part) return;
    part->attempt->confirm = std::move(*confirm);
    if (part->phase == Phase::kMoved) moved(*part), settle(part->state);
  } else if (const auto* extend = std::get_if<Extend>(&record)) {
    if (PeerTransfer* const part = about(peer, extend->id, extend->epoch))
      on_extend(*part, *extend);
  }
}

void ReceiveHandshake::on_offer(PeerState& peer, Offer& offer) {
  const Layout& layout = *peer.layout;
  layout.coverage(offer.overlaps);  // which checks them
  if (!layout.by_content) {
    offer.identity.contents.clear();
  } else if (offer.identity.contents.empty()) {
    throw Breach("the offer does not state its contents");
  } else {
    msgpack::Value(offer.identity.tag).bytes();
  }
  if (offer.blocks) layout.src.check(*offer.blocks, offer.identity.tokens, 0, offer.upto);

  TransferState& state = open(offer.id);
  const PeerTransfer* const known = state.part_of(peer);
  const Offer* const before = known && known->attempt ? &known->attempt->offer : nullptr;
  const auto taken = [&](u64 index) { return state.offered.meets(layout.overlaps[index]); };
  if (state.aborted ||
      (!before && std::any_of(offer.overlaps.begin(), offer.overlaps.end(), taken)))
    return void(notify(Notice::kUnmatched, state, &peer));
  PeerTransfer& part = part_for(state, peer);
  if (part.phase == Phase::kDone) return;
  if (before && (before->overlaps != offer.overlaps || offer.epoch <= before->epoch))
    throw Breach("the offer contradicts the one before it");
  if (!state.request) {
    Notice& notice = notify(Notice::kNamed, state, &peer);
    notice.seconds = offer.seconds;
    if (!state.identity) notice.offer = std::make_shared<Offer>(offer);
  }
  const SharedTables blocks = std::move(offer.blocks);
  for (u64 index : offer.overlaps) state.offered.add(layout.overlaps[index]);
  state.offered.excuse(layout.excused);
  part.phase = Phase::kOffered, part.attempt = Attempt{std::move(offer), now, blocks};
  if (!state.identity) state.identity = part.attempt->offer.identity;
  if (matches(state, part.attempt->offer)) advance(part);
}

bool ReceiveHandshake::matches(TransferState& state, const Offer& offer) {
  if (!difference(offer.identity, *state.identity)) return true;
  fail(state, {Failure::kMismatch, {}, 0, offer.identity, *state.identity});
  return false;
}

void ReceiveHandshake::advance(PeerTransfer& part) {
  TransferState& state = part.state;
  if (part.phase != Phase::kOffered || part.channel || state.over()) return;
  if (!state.request || state.request->gated) return;
  const Request& request = *state.request;
  Attempt& attempt = *part.attempt;
  const Offer& offer = attempt.offer;
  const auto found = part.peer->channels.find(offer.channel);
  if (found == part.peer->channels.end()) return;
  const auto& channel = found->second;
  const bool pulled = channel->mode == ChannelMode::kPull;
  attempt.skip = request.skip, attempt.waited = now - attempt.offered_at;
  const auto has_segments = [&](u64 index) {
    const Overlap& overlap = part.peer->layout->overlaps[index];
    return overlap.has_segments(overlap.moved(request.identity.tokens, request.skip));
  };
  if (std::none_of(offer.overlaps.begin(), offer.overlaps.end(), has_segments))
    return skip_all(part, channel);
  if (pulled && (!attempt.peer_tables || offer.slot >= channel->peer_slots))
    return fail(state, {Failure::kProtocol, "the offer names no blocks to read"});
  if (channel->jobs.count(offer.epoch))
    return fail(state, {Failure::kProtocol, "the offer's epoch is in use"});
  const i64 priority = request.priority ? request.priority : offer.priority;
  if (pulled) {
    start_job(part, channel, offer.slot, offer.generation, priority);
    plan(part, attempt.peer_tables, request.tables, offer.upto);
  } else {
    start_job(part, channel, 0, 0, priority);
    plan(part, nullptr, request.tables, request.identity.tokens);
  }
  if (pulled && !channel->checksum) return;
  part.access.remote = channel->mode == ChannelMode::kWrite;
  send(part, Grant{state.id, offer.epoch, request.skip, request.priority,
                   part.access.remote ? request.tables : nullptr});
}

// We need none of this sender's tokens, so only a payload is left to wait for.
void ReceiveHandshake::skip_all(PeerTransfer& part, std::shared_ptr<ChannelState> channel) {
  const Offer& offer = part.attempt->offer;
  const bool needs_grant = channel->mode != ChannelMode::kPull || channel->checksum;
  // The first release does not say `has_payload`, but only that makes it confirm a plain pull.
  const bool awaited = needs_grant ? offer.has_payload : offer.confirms;
  part.phase = Phase::kMoved, part.channel = std::move(channel);
  part.attempt->skip = offer.identity.tokens;
  if (part.attempt->confirm || !awaited) {
    acknowledge(part, 0, 0);
    settle(part.state);
  } else if (needs_grant) {
    send(part, Grant{offer.id, offer.epoch, offer.identity.tokens});
  }
}

void ReceiveHandshake::on_extend(PeerTransfer& part, const Extend& extend) {
  Attempt& attempt = *part.attempt;
  Offer& offer = attempt.offer;
  if (!attempt.peer_tables) return;
  if (extend.upto < offer.upto || extend.upto > offer.identity.tokens)
    throw Breach("the next chunk ends before the last, or after the request");
  part.peer->layout->src.check(*extend.blocks, offer.identity.tokens, 0, extend.upto);
  attempt.peer_tables = extend.blocks, offer.upto = extend.upto;
  const bool running = part.phase == Phase::kGranted && part.access.local;
  if (running && part.channel->mode == ChannelMode::kPull)
    plan(part, extend.blocks, part.state.request->tables, offer.upto);
}

void ReceiveHandshake::moved(PeerTransfer& part) {
  const Attempt& attempt = *part.attempt;
  if (attempt.skip == attempt.offer.identity.tokens) return acknowledge(part, 0, 0);
  const ChannelState& channel = *part.channel;
  const bool needs_confirm =
      attempt.offer.confirms || channel.checksum || channel.mode != ChannelMode::kPull;
  if (needs_confirm && !attempt.confirm) return;
  if (channel.checksum && attempt.job->checksums != attempt.confirm->checksums) {
    const auto &ours = attempt.job->checksums, &theirs = attempt.confirm->checksums;
    const auto at = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end()).first;
    const u32 layer = part.peer->layout->layers[at == ours.end() ? 0 : at - ours.begin()];
    return fail(part.state, {Failure::kChecksum, {}, layer});
  }
  acknowledge(part, attempt.job->nbytes, attempt.job->wire_seconds);
}

void ReceiveHandshake::acknowledge(PeerTransfer& part, u64 nbytes, double wire_seconds) {
  const Attempt& attempt = *part.attempt;
  Result& result = part.state.result;
  part.phase = Phase::kDone;
  result.nbytes += nbytes, result.wire_seconds = std::max(result.wire_seconds, wire_seconds);
  if (!result.payload && attempt.confirm) result.payload = attempt.confirm->payload;
  for (const Overlap& overlap : part.peer->layout->overlaps) {
    result.exact_windows |= overlap.dst.window && !overlap.whole_blocks;
  }
  send(part, Ack{part.state.id, nbytes, attempt.waited, wire_seconds});
}

bool ReceiveHandshake::whole(const TransferState& state) const {
  const auto due = [](const PeerTransfer& part) {
    return part.attempt && part.phase != Phase::kDone;
  };
  return state.offered.covered().holds(everything_) &&
         std::none_of(state.parts.begin(), state.parts.end(), due);
}

}  // namespace kvxfer
