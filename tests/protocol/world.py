"""Prefill and decode ranks around the real kvxfer.life, with every access to a pool checked."""

import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from kvxfer import CacheSpec
from kvxfer.cache.memory import dense_placement
from kvxfer.plan.layout_map import sends_to
from kvxfer.protocol.common import DRAIN_SECONDS
from kvxfer.protocol.receiving import Receiving
from kvxfer.protocol.sending import Sending
from tests.protocol.links import Peer

LAYERS, HEADS, MOST_TOKENS, NUM_BLOCKS = 2, 2, 4, 256
LONGEST_TIMEOUT = 30.0
THREADS = ("control", "lanes", "caller")
FAULT_REASONS = {"cancelled", "rejected", "expired", "peer_lost", "link_lost", "duplicate"}


@dataclass
class Request:
    id: str
    tokens: int
    skip: int = 0
    first_chunk: int = MOST_TOKENS
    has_payload: bool = False
    decode_dials: bool = False
    gated: bool = False
    timeout: float = LONGEST_TIMEOUT
    earliest_deadline: float = float("inf")
    landed: set = field(default_factory=set)


@dataclass
class Slot:
    generation: int = 0
    levels: list = field(default_factory=list)


class ProgressTable(list):
    def revoke(self, slot):
        self[slot].generation += 1

    def subscribe(self, slot, bell):
        """Lanes of the model look for themselves."""


@dataclass(eq=False)
class Call:
    """A caller's transfer."""

    node: "Node"
    request: Request
    blocks: list
    attempt: object
    todo: deque = field(default_factory=deque)
    outcome: str | None = None

    def cells(self, first=0, upto=MOST_TOKENS, layers=range(LAYERS)):
        """Each place in the pool, with the value that belongs there."""
        size, heads = self.node.spec.block_size, self.node.spec.held_groups[0].heads
        tokens = range(first, min(upto, self.request.tokens))
        return {
            (self.blocks[t // size], t % size, layer, head): (self.request.id, t, layer, head)
            for t, layer, head in itertools.product(tokens, layers, heads)
        }


class Node:
    """One process. Freed blocks and slots are the first to be taken again."""

    def __init__(self, world, address, spec, offset):
        self.world, self.address, self.spec, self.offset = world, address, spec, offset
        self.sending = address.startswith("prefill")
        self.placement = dense_placement(spec, NUM_BLOCKS, False)
        self.pool, self.owners, self.free = {}, {}, list(range(NUM_BLOCKS))
        self.board, self._free_slots = ProgressTable(), []
        self.peers, self._dialed, self.calls = [], {}, {}
        self.reports = deque()
        self.stalled = set()
        """Of THREADS. A frozen process has all three."""
        if self.sending:
            self.life = Sending(self.clock, self._ended, self.board)
        else:
            self.life = Receiving(self.clock, self._ended, lambda _: None, spec)

    def clock(self):
        return self.world.now + self.offset

    def read(self, id, places):
        if id is not None:
            assert self.owners.get(places[0][0]) == id, f"{id} read its source after it was done"
        return [self.pool.get(place) for place in places]

    def write(self, id, places, values):
        assert self.owners.get(places[0][0]) == id, f"{id} wrote after it was done"
        assert not self.calls[id].todo, f"{id} wrote before the caller's stream let it"
        self.pool.update(zip(places, values, strict=True))
        self.calls[id].request.landed.update(values)

    def call(self, request):
        blocks = [self.free.pop() for _ in range(0, request.tokens, self.spec.block_size)]
        self.owners |= dict.fromkeys(blocks, request.id)
        attempt = self.life.prepare(request.id)
        self.calls[request.id] = call = Call(self, request, blocks, attempt)
        attempt.num_tokens, attempt.tables = request.tokens, {"": np.array(blocks, np.int32)}
        (self._prepare_send if self.sending else self._prepare_receive)(call, attempt)
        others = [node for node in self.world.nodes.values() if node.sending != self.sending]
        dials = request.decode_dials != self.sending
        self._note_deadline(request, request.timeout)
        self.life.begin(attempt, call, request.timeout, [self._dial(n) for n in others if dials])

    def renew(self, call, seconds):
        self._note_deadline(call.request, seconds)
        self.life.renew(call.attempt, seconds)

    def steps(self, stalled):
        channels = [channel for peer in self.peers for channel in peer.channels]
        for channel in channels:
            yield from channel.nic_steps()
            if "lanes" not in stalled:
                yield from channel.lane_steps()
        if "caller" not in stalled:
            for call in self.calls.values():
                if call.todo and not call.outcome:
                    yield lambda call=call: call.todo.popleft()()
        if "control" not in stalled:
            for peer in self.peers:
                yield from peer.steps()
            if self.reports:
                yield lambda: self.reports.popleft()()
            if any(attempt.deadline <= self.clock() for attempt in self.life.live.values()):
                yield self.life.tick

    def _note_deadline(self, request, seconds):
        request.earliest_deadline = min(request.earliest_deadline, self.world.now + seconds)

    def _dial(self, other):
        if other.address not in self._dialed or self._dialed[other.address].ended:
            self._dialed[other.address] = Peer(self, other.address).dial()
        return self._dialed[other.address]

    def _prepare_send(self, call, send):
        request = call.request
        if not self._free_slots:
            self._free_slots.append(len(self.board))
            self.board.append(Slot())
        send.slot = self._free_slots.pop()
        slot = self.board[send.slot]
        slot.generation, slot.levels = slot.generation + 1, [0] * LAYERS
        send.generation, send.has_payload = slot.generation, request.has_payload
        send.upto = min(request.first_chunk, request.tokens)

        def compute(layer):
            self.pool |= call.cells(upto=send.upto, layers=[layer])
            slot.levels[layer] = send.upto

        chunk = [lambda layer=layer: compute(layer) for layer in range(LAYERS)]
        call.todo += chunk
        if send.upto < request.tokens:
            call.todo += [lambda: self.life.extend(send, send.tables, request.tokens), *chunk]
        if request.has_payload:
            call.todo.append(lambda: self.life.set_payload(send, request.id.encode()))

    def _prepare_receive(self, call, receive):
        receive.skip, receive.gated = call.request.skip, call.request.gated
        self.pool |= dict.fromkeys(call.cells(), "stale")
        if receive.gated:
            call.todo.append(lambda: self.life.ungate(receive))

    def _ended(self, attempt):
        call, request = attempt.transfer, attempt.transfer.request
        assert call.outcome is None, f"{request.id} ended twice"
        call.outcome = attempt.error.reason if attempt.error else "ok"
        moved = call.cells(request.skip)
        if attempt.error:
            assert call.outcome in FAULT_REASONS, attempt.error
            early = self.world.now < request.earliest_deadline - 1e-6
            assert not (early and call.outcome == "expired"), f"{request.id} expired early"
        elif self.sending:
            # Ranks that hold the same head take turns.
            group, size = self.spec.held_groups[0], self.world.sizes[1]
            owes = any(sends_to(group, self.spec, size, rank, request.id) for rank in range(size))
            delivered = request.landed >= {*moved.values()}
            assert delivered or not owes, f"{request.id} succeeded undelivered"
        else:
            found = {place: self.pool[place] for place in call.cells()}
            assert found == dict.fromkeys(found, "stale") | moved, f"{request.id} has wrong data"
            has_payload = request.has_payload and moved
            assert attempt.payload == (request.id.encode() if has_payload else None)
        self.pool |= dict.fromkeys(call.cells(), "reused")
        for block in call.blocks:
            del self.owners[block]
        self.free += call.blocks
        if self.sending:
            self._free_slots.append(attempt.slot)


class World:
    def __init__(self, kind, checksum, sizes, offsets):
        """`sizes` are the tensor-parallel sizes of prefill and decode."""
        self.kind, self.checksum, self.now, self.nodes = kind, checksum, 0.0, {}
        self.sizes, offsets = sizes, itertools.cycle(offsets)
        for side, size, block_size in zip(("prefill", "decode"), sizes, (2, 3), strict=True):
            for rank in range(size):
                spec = CacheSpec(LAYERS, HEADS, 1, block_size, "uint8", tp_size=size, tp_rank=rank)
                self.nodes[f"{side}{rank}"] = Node(self, f"{side}{rank}", spec, next(offsets))

    def run(self, random, count, lag=0.0):
        """Take up to `count` of the steps that can happen now. Returns whether all is quiet.

        Each thread sits this run out with the chance `lag`: a fair schedule finds few races.
        """
        stalled = {
            node: node.stalled | {thread for thread in THREADS if random.random() < lag}
            for node in self.nodes.values()
        }
        for _ in range(count):
            if not (steps := [step for node in stalled for step in node.steps(stalled[node])]):
                return True
            random.choice(steps)()
        return False

    def restart(self, old):
        """Its pool and board stay as they are, since a receiver may have mapped them."""
        self.nodes[old.address] = Node(self, old.address, old.spec, -old.offset)
        for peer in old.peers:
            peer.sever(survivors=1000)
            for channel in peer.channels:
                channel.stop()

    def settle(self, random):
        """With no more faults, let every deadline pass."""
        for node in self.nodes.values():
            node.stalled.clear()
        for seconds in 0, *[LONGEST_TIMEOUT + 2 * DRAIN_SECONDS] * 2, DRAIN_SECONDS:
            self.now += seconds
            assert self.run(random, 10_000), "the ends never stop talking"
