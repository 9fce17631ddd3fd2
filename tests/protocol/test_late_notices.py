"""The machine's steps around the handshake, in orders that a random schedule does not reach."""

from random import Random

from kvxfer.protocol import codec
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.messages import Offer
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


def test_a_step_ends_though_a_peer_makes_notices_as_fast_as_they_are_read():
    world = World(Mode.STREAM, False, (1, 1), [0])
    world.nodes["prefill0"].call(Request("a", 4))
    assert world.run(Random(0), 1000)
    receiver = world.nodes["decode0"]
    (peer,) = receiver.connections
    flood = [codec.encode(Offer(str(n), n, 1, 4, 1.0, [0], True)) for n in range(100)]

    def offer_another(*_):
        if flood:
            receiver.handshake.give("receive", peer.native, flood.pop())

    receiver.machine.on_news = offer_another
    offer_another()
    with receiver.driver():
        pass
    assert flood
