"""Deadlines are found without a walk over the transfers."""

import math
from random import Random

from kvxfer.protocol.deadlines import Deadlines
from kvxfer.protocol.state import Admission


def test_it_finds_what_a_walk_would_and_keeps_little_else():
    random, deadlines, live = Random(0), Deadlines(), {}
    for now in range(20_000):
        id, step = str(random.randrange(50)), random.randrange(4)
        if step == 0:
            state = live.setdefault(id, Admission(id, None))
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
