"""An endpoint's threads do not grow with its TCP peers."""

import os
import resource

import pytest

import kvxfer
from kvxfer import CacheSpec, KVCache, Network
from tests.endpoint.faults.support import NEVER, on
from tests.harness.endpoints import PATIENCE, until

SPEC = CacheSpec(1, 1, 8, 1, "uint8")
NETWORK = Network(tcp_streams=2, peer_timeout=NEVER)


def allow_descriptors(end):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def threads(end):
    return len(os.listdir("/proc/self/task"))


def call_for_each(end, numbers, method):
    for number in numbers:
        getattr(end, method)(str(number), blocks=[number], num_tokens=1, timeout=NEVER)
        if method == "send":
            end.ready(str(number))


def add_peers(end, numbers, address):
    """Each is a further endpoint in this process, and stays open after its one transfer."""
    for number in numbers:
        cache = KVCache.allocate(SPEC, 1)
        peer = type(end.end)(cache, transport="tcp", listen=None, network=NETWORK)
        if isinstance(peer, kvxfer.Sender):
            transfer = peer.send(str(number), address, [0], 1)
            transfer.ready(0)
        else:
            transfer = peer.expect(str(number), [0], 1, source=address)
        transfer.wait(PATIENCE)
        end.transfers[number] = peer


@on("tcp")
@pytest.mark.parametrize(
    ("kind", "method", "other"), [("Sender", "send", "Receiver"), ("Receiver", "expect", "Sender")]
)
def test_200_peers_need_no_more_threads_than_4(cluster, kind, method, other):
    hub = cluster.start(kind, SPEC, 200, listen="127.0.0.1:0", network=NETWORK)
    peers = cluster.start(other, SPEC, 1)
    hub.run(allow_descriptors), peers.run(allow_descriptors)

    def serve(numbers):
        hub.run(call_for_each, numbers, method)
        peers.run(add_peers, numbers, hub.address)

    serve(range(4))
    with_four = hub.run(threads)
    for first in range(4, 200, 49):
        serve(range(first, first + 49))
    assert [peer["transport"] for peer in hub.api("status")["peers"]] == ["tcp"] * 200
    until(lambda: hub.run(threads) <= with_four, 20, what="only the set-up threads were more")
