"""Beside 10,000 idle transfers, no step of another runs as many lines as there are of them."""

import pytest

from kvxfer import CacheSpec, KVCache, Receiver, Sender
from kvxfer.api.view import endpoint_of
from tests.harness.endpoints import until
from tests.harness.lines import Lines

IDLE = 10_000
SPEC = CacheSpec(1, 1, 8, 1, "uint8")


def tick(*views):
    for endpoint in map(endpoint_of, views):
        with endpoint._driver as machine:
            machine.tick()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_transfer_an_expiry_and_a_tick_pass_the_idle_ones_by(transport):
    pools = [KVCache.allocate(SPEC, IDLE + 2) for _ in "ab"]
    with Lines() as lines, Sender(pools[0], transport) as sender, Receiver(pools[1]) as receiver:
        to = receiver.address
        sender.connect(to)
        for block in range(IDLE):
            receiver.expect(f"idle-{block}", [block], 1, timeout=3600)
            sender.send(f"idle-{block}", to, [block], 1, timeout=3600)

        def move(id):
            sent = sender.send(id, to, [IDLE], 1)
            sent.ready(0)
            receiver.expect(id, [IDLE], 1).wait(60)
            sent.wait(60)
            tick(sender, receiver)

        move("behind the last offer and grant")
        with lines.counting():
            move("counted")
            lapsed = receiver.expect("lapsed", [IDLE + 1], 1, timeout=0.001)
            assert receiver.offers() == [] and len(sender.finished()) == 2
            until(lambda: lapsed.error)
        assert lapsed.error.reason == "expired" and 0 < lines.count < IDLE
