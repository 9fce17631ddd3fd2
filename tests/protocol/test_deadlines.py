"""Deadlines and replaced channels are found without a walk over the transfers."""

import math
from collections import deque
from random import Random

from kvxfer.protocol.choice import Mode
from kvxfer.protocol.deadlines import Deadlines
from kvxfer.protocol.peer import Peer, Profile
from kvxfer.protocol.state import ChannelState, PeerTransfer, TransferState
from tests.harness.lines import Lines


def test_it_finds_what_a_walk_would_and_keeps_little_else():
    random, deadlines, live = Random(0), Deadlines(), {}
    for now in range(20_000):
        id, step = str(random.randrange(50)), random.randrange(4)
        if step == 0:
            state = live.setdefault(id, TransferState(id))
            deadlines.set(state, now + random.choice([0, 5, 50, 10**9]))
        elif step == 1 and id in live:
            live[id].deadline += random.randrange(50)
        elif step == 2 and live.pop(id, None):
            deadlines.remove(id)
        else:
            due = sorted(state.id for state in live.values() if state.deadline <= now)
            assert sorted(state.id for state in deadlines.passed(now)) == due
            first = min((state.deadline for state in live.values()), default=math.inf)
            assert (first if due else now + 1) <= deadlines.next_alarm() <= first
            assert len(deadlines._heap) <= 2 * len(live)


def test_a_replaced_channel_closes_after_its_last_transfer_and_no_tick_walks_the_others():
    peer, idle = Peer("decode", Profile(True, None), deque()), 10_000
    peer.is_open = True
    old, new = (ChannelState(n, Mode.PULL, "shm", False, (0, n), False, 1) for n in (1, 2))
    for channel in old, new:
        peer.propose_channel()
        peer.built(channel, 0.0)
    for number in range(2 * idle + 1):
        part = PeerTransfer(peer, channel=old if number == idle else new)
        peer.transfers[str(number)] = TransferState(str(number), peers={peer: part})
    peer.tick(0.0)
    with (lines := Lines()).counting():
        peer.tick(0.0)
    assert old.is_open and lines.count < idle
    del peer.transfers[str(idle)]
    peer.tick(0.0)
    assert not old.is_open
