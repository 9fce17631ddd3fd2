"""The machine's steps around the handshake, in orders that a random schedule does not reach."""

from random import Random

from kvxfer.protocol.choice import Mode
from tests.protocol.world import Request, World


def test_a_channel_that_breaks_while_it_is_built_is_replaced_for_the_send_that_waits():
    world, request = World(Mode.STREAM, False, (1, 1), [0]), Request("a", 4)
    for node in world.nodes.values():
        node.call(request)
    (connection,) = world.nodes["prefill0"].connections.values()
    random = Random(0)
    while not connection.channels:
        assert not world.run(random, 1)
    connection.channel_broke(1)
    assert world.run(random, 1000)
    assert [node.calls["a"].outcome for node in world.nodes.values()] == ["ok", "ok"]
