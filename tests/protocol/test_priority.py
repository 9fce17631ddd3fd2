"""Whichever side has workers, its jobs get the receiver's priority, or else the sender's."""

from random import Random

import msgpack
import pytest

from kvxfer.native import _core
from kvxfer.protocol import codec, messages
from kvxfer.protocol.choice import Mode
from tests.protocol.world import Node, Request, World


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize(
    ("sent", "expected", "effective"),
    [(0, 0, 0), (-(2**63), 0, -(2**63)), (0, 2**63 - 1, 2**63 - 1), (7, -2, -2)],
)
def test_both_sides_jobs_get_the_effective_priority(
    monkeypatch, mode, checksum, sent, expected, effective
):
    carry_out, started = Node.run_natively, {}

    def note(node, action):
        if isinstance(action, _core.StartJob):
            started[node.address] = action.priority
        carry_out(node, action)

    monkeypatch.setattr(Node, "run_natively", note)
    world = World(mode, checksum, (1, 1), [0])
    request = Request("a", 4, send_priority=sent, expect_priority=expected)
    for node in world.nodes.values():
        node.call(request)
    assert world.run(Random(0), 1000)
    assert [node.calls["a"].outcome for node in world.nodes.values()] == ["ok", "ok"]
    with_workers = ["decode0"] if mode is Mode.PULL and not checksum else world.nodes
    assert started == dict.fromkeys(with_workers, effective)


@pytest.mark.parametrize(
    "message", [messages.Offer("a", 1, 1, 16, 1.0, [0], False), messages.Grant("a", 1, 0)]
)
def test_the_field_is_left_out_when_0_and_refused_beyond_64_bits(message):
    fields = msgpack.unpackb(codec.encode(message))
    assert "priority" not in fields
    with pytest.raises(ValueError, match="priority"):
        codec.decode(msgpack.packb(fields | {"priority": 2**63}))
