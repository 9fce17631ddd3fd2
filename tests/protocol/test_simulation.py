"""Both sides' decisions under any order of events: delays, outages, cancels, restarts, clocks.

The world asserts, as things happen, that no success has wrong data, that nothing is read or written
after done, and that nothing ends twice. In the end every transfer must have ended.
"""

import itertools
import os
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from kvxfer.errors import TransferError, rejection
from kvxfer.protocol.choice import Mode
from tests.protocol.channels import Channel
from tests.protocol.world import (
    LONGEST_TIMEOUT,
    MOST_TOKENS,
    NETWORKS,
    THREADS,
    Node,
    Request,
    World,
)

SEED = int(os.environ.get("SIMULATION_SEED", "0"))
HISTORIES = int(os.environ.get("SIMULATION_HISTORIES", "100"))
ANY = st.integers(0, 11)


class Endpoints(RuleBasedStateMachine):
    """Each rule does one thing to the world, and then lets it run a little."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.ids, self.uncalled = mode, map(str, itertools.count()), []
        self.world, self.sound = None, True

    @initialize(
        checksum=st.sampled_from([False, False, True]),
        sizes=st.sampled_from([(1, 1), (2, 1), (1, 2), (4, 1)]),
        offsets=st.lists(st.sampled_from([0, -9000, 9000]), min_size=2, max_size=3),
        schedule=st.integers(0, 2**32),
    )
    def start(self, checksum, sizes, offsets, schedule):
        self.world, self.random = World(self.mode, checksum, sizes, offsets), Random(schedule)

    @rule(
        tokens=st.integers(1, MOST_TOKENS),
        skip=st.sampled_from([0, 0, 0, 1, 3]),
        first_chunk=st.sampled_from([MOST_TOKENS, MOST_TOKENS, 1, 2]),
        flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
        timeout=st.sampled_from([LONGEST_TIMEOUT, LONGEST_TIMEOUT, 2.0, 0.2]),
    )
    def request(self, tokens, skip, first_chunk, flags, timeout):
        self._submit(tokens, min(skip, tokens), first_chunk, *flags, timeout)
        self._run()

    @rule(which=ANY)
    def cancel(self, which):
        if call := self._live_call(which):
            with call.node.driver() as machine:
                machine.fail(call.request.id, TransferError("cancelled", "it was cancelled"))
        self._run()

    @rule(which=ANY, seconds=st.sampled_from([0.1, 5.0]))
    def renew(self, which, seconds):
        if call := self._live_call(which):
            call.node.renew(call, seconds)
        self._run()

    @rule(which=ANY)
    def reject(self, which):
        if self.uncalled:
            address, request = self.uncalled.pop(which % len(self.uncalled))
            with self.world.nodes[address].driver() as machine:
                machine.reject(request.id, rejection(request.id, ""))
        self._run()

    @rule(seconds=st.sampled_from([0.15, 1.0, 2.5]))
    def time_passes(self, seconds):
        self.world.now += seconds
        self._run()

    @rule(which=ANY, threads=st.sets(st.sampled_from(THREADS)) | st.just({*THREADS}))
    def stall(self, which, threads):
        self._node(which).stalled = {*threads}
        self._run()

    @rule(which=ANY, survivors=st.integers(0, 3))
    def lose_a_connection(self, which, survivors):
        if whole := [each for each in self._node(which).connections.values() if not each.severed]:
            self.random.choice(whole).sever(survivors)
        self._run()

    @rule(which=ANY, survivors=st.integers(0, 3))
    def break_a_data_path(self, which, survivors):
        if channels := [c for c in self._node(which).channels() if c.native and c.native.is_open]:
            self.random.choice(channels).snap(survivors)
        self._run()

    @rule(network=st.sampled_from(NETWORKS))
    def change_the_network(self, network):
        self.world.network = network
        self._run()

    @rule(which=ANY)
    def restart(self, which):
        self.world.restart(self._node(which))
        self._run()

    def teardown(self):
        if not (self.world and self.sound):
            return
        world, self.uncalled = self.world, []
        world.settle(self.random)
        for node in world.nodes.values():
            assert all(call.outcome for call in node.calls.values()), "a transfer never ended"
            machine, peers = node.machine, node.connections
            assert not (machine.live or len(node.handshake.real) or machine._refused)
            assert not any(peer.has_transfers for peer in peers)
            assert all(len(peer.channels) <= 1 for peer in peers), "a replaced channel stayed open"
        for decode_dials in False, True:  # whatever happened, the next ones succeed unaided
            request = Request(next(self.ids), MOST_TOKENS, decode_dials=decode_dials)
            for node in world.nodes.values():
                node.call(request)
            world.run(self.random, 10_000)
            assert {node.calls[request.id].outcome for node in world.nodes.values()} == {"ok"}

    def _submit(self, *fields):
        request = Request(next(self.ids), *fields)
        self.uncalled += [(address, request) for address in self.world.nodes]

    def _run(self):
        """Keep the endpoints busy, so that the next fault finds transfers in every phase."""
        random, self.sound = self.random, False
        for _ in range(random.randint(1, 3)):
            quiet = self.world.run(random, random.randrange(40), lag=0.25)
            if quiet and not self.uncalled:
                self._submit(random.randint(1, MOST_TOKENS))
            for address, request in self.uncalled[:]:
                if "caller" not in self.world.nodes[address].stalled and random.random() < 0.6:
                    self.uncalled.remove((address, request))
                    self.world.nodes[address].call(request)
        self.sound = True

    def _node(self, which):
        return list(self.world.nodes.values())[which % len(self.world.nodes)]

    def _live_call(self, which):
        calls = [c for n in self.world.nodes.values() for c in n.calls.values() if not c.outcome]
        return calls[~(which % len(calls))] if calls else None


def simulate(mode, histories):
    chosen = settings(
        max_examples=histories,
        stateful_step_count=30,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(lambda: Endpoints(mode)), settings=chosen)


@pytest.mark.parametrize("mode", Mode)
def test_no_wrong_success_no_access_after_done_and_one_end_each(mode):
    simulate(mode, HISTORIES)


def cancel_as_if_the_writer_had_stopped(channel, epoch, cancel=Channel.cancel):
    node, job = channel.node, channel._jobs.get(epoch)
    cancel(channel, epoch)
    if job and not node.sending:
        state, peer = node.machine.live[job.id].state, channel.connection.peer
        node.handshake.give("writer_stopped", state, peer.native, epoch)


def cancel_without_waiting(channel, epoch):
    if job := channel._jobs.get(epoch):
        job.cancelled = True
        channel._job_ended(job, moved=False)


@pytest.mark.parametrize(
    ("mode", "owner", "name", "flaw", "symptom"),
    [
        (Mode.PULL, Node, "revoke", lambda *_: None, "has wrong data|differs from its source"),
        (Mode.WRITE, Channel, "cancel", cancel_as_if_the_writer_had_stopped, "wrote after"),
        (Mode.STREAM, Channel, "cancel", cancel_without_waiting, "after it was done"),
    ],
    ids=["source-not-revoked", "writer-not-fenced", "workers-not-awaited"],
)
def test_the_simulation_finds_a_planted_flaw(monkeypatch, mode, owner, name, flaw, symptom):
    monkeypatch.setattr(owner, name, flaw)
    with pytest.raises(AssertionError, match=symptom):
        simulate(mode, 3000)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize(("outage", "meanwhile"), [("degraded", "one-nic"), ("fallback", "slow")])
def test_the_best_transport_comes_back_and_no_transfer_fails_meanwhile(mode, outage, meanwhile):
    world, random = World(mode, False, (1, 1), [0]), Random(SEED)

    def transport_of(id):
        request = Request(id, MOST_TOKENS)
        for node in world.nodes.values():
            node.call(request)
        assert world.run(random, 10_000)
        assert {node.calls[id].outcome for node in world.nodes.values()} == {"ok"}
        (peer,) = world.nodes["prefill0"].connections
        return peer.current.transport

    assert transport_of("before") == "best"
    world.network = outage
    world.nodes["prefill0"].channels()[0].snap(0)
    assert transport_of("during") == meanwhile
    world.now += 3
    assert transport_of("after a probe in vain") == meanwhile
    world.network, world.now = "whole", world.now + 17
    assert transport_of("after") == "best"


def test_of_three_leases_only_the_renewed_one_outlives_its_second():
    world, random = World(Mode.PULL, False, (1, 1), [0]), Random(SEED)
    node = world.nodes["prefill0"]
    for id in "XYZ":
        node.call(Request(id, 1, timeout=1.0))
    for tenth in range(1, 31):
        world.now = tenth / 10
        node.renew(node.calls["X"], 1.0)
        world.run(random, 1000)
        lapsed = "expired" if tenth >= 10 else None
        assert [call.outcome for call in node.calls.values()] == [None, lapsed, lapsed]
