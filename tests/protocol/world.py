"""Prefill and decode ranks around the real machines, with every access to a pool checked."""

import itertools
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvxfer import CacheSpec
from kvxfer.cache.memory import dense_placement
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol import actions, requests
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.machine import DRAIN_SECONDS
from kvxfer.protocol.peer import Profile
from kvxfer.protocol.receiving import ReceiveMachine
from kvxfer.protocol.sending import SendMachine
from tests.protocol.channels import Transport
from tests.protocol.connections import Connection
from tests.protocol.dispatcher import Dispatcher

LAYERS, HEADS, MOST_TOKENS, NUM_BLOCKS = 2, 2, 4, 256
LONGEST_TIMEOUT = 30.0
THREADS = ("control", "messages", "workers", "caller")
NETWORKS = ("whole", "degraded", "fallback", "down")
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
    send_priority: int = 0
    expect_priority: int = 0
    earliest_deadline: float = float("inf")
    landed: set = field(default_factory=set)


@dataclass
class Slot:
    generation: int = 0
    watermarks: list = field(default_factory=list)


@dataclass(eq=False)
class Call:
    """A caller's transfer."""

    node: "Node"
    request: Request
    blocks: list
    ending: _core.Ending = field(default_factory=_core.Ending)
    slot: int | None = None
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
        self.progress_table, self._free_slots = [], []
        self.connections, self._dialed, self.calls = {}, {}, {}
        self.events = deque()
        self.stalled = set()
        """Of THREADS. A frozen process has them all."""
        profile = Profile(self.sending, self.placement, world.checksum)
        self.machine = (SendMachine if self.sending else ReceiveMachine)(profile)
        self.handshake = self.machine.handshake = Dispatcher(self.machine.handshake, self)
        self.hello = profile.hello()
        self._ticked_at = world.now

    @contextmanager
    def driver(self):
        handlers = dict.fromkeys(actions.Action.__subclasses__(), self._carry_out)
        self.machine.set_time(self.clock())
        self.machine.carry_out(handlers)
        yield self.machine
        self.machine.carry_out(handlers)

    def channels(self):
        return [each for found in self.connections.values() for each in found.channels.values()]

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
        self.calls[request.id] = call = Call(self, request, blocks)
        others = [node for node in self.world.nodes.values() if node.sending != self.sending]
        dials = request.decode_dials != self.sending
        peers = [self._dial(node, request.timeout).peer for node in others if dials]
        self._note_deadline(request, request.timeout)
        (self._send if self.sending else self._expect)(call, {"": np.int32(blocks)}, peers)

    def renew(self, call, seconds):
        self._note_deadline(call.request, seconds)
        with self.driver() as machine:
            machine.renew(call.request.id, seconds)

    def revoke(self, slot):
        self.progress_table[slot].generation += 1

    def steps(self, stalled):
        yield from self._native_steps(stalled)
        if "caller" not in stalled:
            for call in self.calls.values():
                if call.todo and not call.outcome:
                    yield lambda call=call: call.todo.popleft()()
        if "control" not in stalled:
            for connection in self.connections.values():
                yield from connection.steps()
            if self.handshake.has_notices:
                yield self._catch_up
            if self.events:
                yield lambda: self.events.popleft()()
            deadlines = (each.deadline for each in self.machine.live.values())
            if self._ticked_at < self.world.now or any(at <= self.clock() for at in deadlines):
                yield self._tick

    def interrupt(self):
        """In the middle of a step of Python's, perhaps take some of the other threads'."""
        random = self.world.random
        while random and random.random() < 0.2:
            if steps := list(self._native_steps(self.stalled)):
                random.choice(steps)()

    def run_natively(self, action):
        match action:
            case _core.Send():
                next(c for c in self.connections.values() if c.key == action.peer).put(action.data)
            case _core.StartJob(channel=state) if state.is_open:
                job = action.epoch, action.totals, action.slot, action.generation
                self._channel(state).start(*job)
            case _core.AddSegments(channel=state) if state.is_open:
                self._channel(state).append(action.epoch, action.plan())
            case _core.StopJob(channel=state) if state.is_open:
                self._channel(state).cancel(action.epoch)
            case _core.Revoke():
                self.revoke(action.slot)

    def _native_steps(self, stalled):
        for channel in self.channels():
            yield from channel.nic_steps()
            if "workers" not in stalled:
                yield from channel.worker_steps()
        for connection in self.connections.values() if "messages" not in stalled else ():
            yield from connection.native_steps()

    def _catch_up(self):
        with self.driver():
            pass

    def _tick(self):
        self._ticked_at = self.world.now
        with self.driver() as machine:
            machine.tick()

    def _carry_out(self, action):
        match action:
            case actions.Send(peer, message):
                self.connections[peer].send(message)
            case actions.BuildChannel(peer, number):
                self.connections[peer].build(number)
            case actions.CloseChannel(peer):
                self.connections[peer].close_channel(action)
            case actions.Disconnect(peer, error):
                self.connections[peer].close(error)
            case actions.Complete(state, result, error):
                self._complete(self.calls[state.id], result.payload, error)

    def _channel(self, state):
        return next(channel for channel in self.channels() if channel.native is state)

    def _note_deadline(self, request, seconds):
        request.earliest_deadline = min(request.earliest_deadline, self.world.now + seconds)

    def _dial(self, other, timeout):
        if other.address not in self._dialed or self._dialed[other.address].ended:
            self._dialed[other.address] = Connection(self, other.address).dial(timeout)
        return self._dialed[other.address]

    def _send(self, call, tables, peers):
        request, id = call.request, call.request.id
        if not self._free_slots:
            self._free_slots.append(len(self.progress_table))
            self.progress_table.append(Slot())
        call.slot = self._free_slots.pop()
        slot = self.progress_table[call.slot]
        slot.generation, slot.watermarks = slot.generation + 1, [0] * LAYERS
        upto = min(request.first_chunk, request.tokens)

        def compute(layer, upto):
            self.pool |= call.cells(upto=upto, layers=[layer])
            slot.watermarks[layer] = upto

        call.todo += [partial(compute, layer, upto) for layer in range(LAYERS)]
        if upto < request.tokens:
            call.todo.append(partial(self._tell, "extend", id, tables, request.tokens))
            call.todo += [partial(compute, layer, request.tokens) for layer in range(LAYERS)]
        if request.has_payload:
            call.todo.append(partial(self._tell, "set_payload", id, id.encode()))
        to, more = [peer.address for peer in peers], (None, upto, request.has_payload)
        send = requests.SendRequest(
            id, to, tables, request.tokens, request.timeout, *more, request.send_priority
        )
        with self.driver() as machine:
            machine.send(send, call.ending, requests.Slot(call.slot, slot.generation), peers, None)

    def _expect(self, call, tables, peers):
        request, source = call.request, [peer.address for peer in peers]
        self.pool |= dict.fromkeys(call.cells(), "stale")
        if request.gated:
            call.todo.append(partial(self._tell, "gate_passed", request.id, call.ending))
        expect = requests.ExpectRequest(
            request.id, tables, request.tokens, request.skip, request.timeout, None, source
        )._replace(priority=request.expect_priority)
        with self.driver() as machine:
            machine.expect(expect, call.ending, request.gated, peers, None)

    def _tell(self, what, id, *arguments):
        with self.driver() as machine:
            if admission := machine.live.get(id):
                getattr(machine.handshake, what)(admission.state, *arguments)

    def _complete(self, call, payload, error):
        request = call.request
        assert call.outcome is None, f"{request.id} ended twice"
        call.outcome = error.reason if error else "ok"
        moved = call.cells(request.skip)
        if error:
            unreachable = call.outcome == "transport" and self.world.was_down
            assert call.outcome in FAULT_REASONS or unreachable, error
            early = self.world.now < request.earliest_deadline - 1e-6
            assert not (early and call.outcome == "expired"), f"{request.id} expired early"
        elif self.sending:
            # Ranks that hold the same head take turns.
            decodes = (node.placement for node in self.world.nodes.values() if not node.sending)
            owes = any(LayoutMap(self.placement, to).native.assigned(request.id) for to in decodes)
            delivered = request.landed >= {*moved.values()}
            assert delivered or not owes, f"{request.id} succeeded undelivered"
        else:
            found = {place: self.pool[place] for place in call.cells()}
            assert found == dict.fromkeys(found, "stale") | moved, f"{request.id} has wrong data"
            assert payload == (request.id.encode() if request.has_payload else None)
        self.pool |= dict.fromkeys(call.cells(), "reused")
        for block in call.blocks:
            del self.owners[block]
        self.free += call.blocks
        if self.sending:
            self._free_slots.append(call.slot)


class World:
    def __init__(self, mode, checksum, sizes, offsets):
        """`sizes` are the tensor-parallel sizes of prefill and decode."""
        self.mode, self.checksum, self.now, self.nodes = mode, checksum, 0.0, {}
        self.network, self.was_down, self.random = "whole", False, None
        self.sizes, offsets = sizes, itertools.cycle(offsets)
        for side, size, block_size in zip(("prefill", "decode"), sizes, (2, 3), strict=True):
            for rank in range(size):
                spec = CacheSpec(LAYERS, HEADS, 1, block_size, "uint8", tp_size=size, tp_rank=rank)
                self.nodes[f"{side}{rank}"] = Node(self, f"{side}{rank}", spec, next(offsets))

    def transport(self):
        """What a channel that is negotiated now will use, if any."""
        self.was_down |= self.network == "down"
        return {
            "whole": Transport("best", self.mode, (0, 2)),
            "degraded": Transport("one-nic", self.mode, (0, 1), degraded=True),
            "fallback": Transport("slow", Mode.STREAM, (-1, 0)),
            "down": None,
        }[self.network]

    def run(self, random, count, lag=0.0):
        """Take up to `count` of the steps that can happen now. Returns whether all is quiet.

        Each thread sits this run out with the chance `lag`: a fair schedule finds few races.
        """
        self.random = random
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
        """Its pool and progress table stay as they are, since a receiver may have mapped them."""
        self.nodes[old.address] = Node(self, old.address, old.spec, -old.offset)
        for connection in old.connections.values():
            connection.sever(survivors=1000)
        for channel in old.channels():
            channel.stop()

    def settle(self, random):
        """With no more faults, let every deadline pass."""
        self.network = "whole"
        for node in self.nodes.values():
            node.stalled.clear()
        for seconds in 0, *[LONGEST_TIMEOUT + 2 * DRAIN_SECONDS] * 2, DRAIN_SECONDS:
            self.now += seconds
            assert self.run(random, 10_000), "the endpoints never stop talking"
