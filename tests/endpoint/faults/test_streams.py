"""TCP connections that break, stall or change bytes, through a proxy of our own."""

import itertools
import os
import socket

import pytest

from kvxfer import CacheSpec, Network
from tests.endpoint.faults.proxy import Proxy, data_port
from tests.endpoint.faults.support import (
    DST,
    LAYER_BYTES,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    begin,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import PATIENCE, until
from tests.harness.pools import POISON

pytestmark = on("tcp")
TWO_STREAMS = Network(tcp_streams=2, peer_timeout=NEVER)


@pytest.fixture
def ends(cluster):
    sender, receiver = (
        kind(SPEC, network=TWO_STREAMS) for kind in (cluster.sender, cluster.receiver)
    )
    with Proxy(receiver) as proxy:
        yield sender, receiver, proxy


def after_bytes(count, harm):
    """Return an `on_bytes` that passes `count` bytes on, and then calls `harm` once."""
    passed = itertools.count()

    def on_bytes(data):
        nonlocal count
        count -= len(data)
        return harm(data) if count < 0 and not next(passed) else data

    return on_bytes


def test_a_stream_that_drops_in_mid_frame_on_request_3_of_12_costs_no_request(ends):
    sender, receiver, proxy = ends
    for number in range(12):
        if number == 2:
            proxy.data.on_bytes = after_bytes(15_000, lambda _: proxy.data.drop(1) or b"")
        move(sender, receiver, str(number), seed=number, to=proxy.address)
    assert sender.metric("kvxfer_reconnects_total") == 1 and len(proxy.data.connections) == 4


def test_a_transfer_whose_streams_break_twice_fails_and_the_next_succeeds(ends):
    sender, receiver, proxy = ends
    begin(sender, receiver, "a", to=proxy.address)
    landed = receiver.metric("kvxfer_bytes_total")
    proxy.data.drop()
    until(lambda: receiver.metric("kvxfer_bytes_total") == 2 * landed)
    proxy.data.drop()
    assert outcomes("a", sender, receiver) == ("link_lost", "link_lost")
    assert sender.on("a", "error").retryable
    move(sender, receiver, "b", seed=1, to=proxy.address)


def test_a_dropped_control_connection_ends_the_link_and_the_next_transfer_makes_another(ends):
    sender, receiver, proxy = ends
    begin(sender, receiver, "a", to=proxy.address)
    proxy.control.drop()
    assert outcomes("a", sender, receiver) == ("peer_lost", "peer_lost")
    move(sender, receiver, "b", seed=1, to=proxy.address)


def first_byte_has_landed(end):
    """Reads through the kernel, as ThreadSanitizer would report a look at blocks in flight."""
    return os.pread(end.cache.memory.shared.fd, 1, 0)[0] != POISON


def test_bytes_that_were_held_up_in_mid_frame_never_land_after_a_cancel(cluster):
    spec = CacheSpec(1, 8, 128, 16, "uint8")
    everything, one_stream = (range(32), 512), Network(tcp_streams=1)
    sender, receiver = cluster.sender(spec, network=one_stream), cluster.receiver(spec)
    with Proxy(receiver) as proxy:
        sender.api("connect", proxy.address)
        proxy.data.on_bytes = after_bytes(200_000, lambda data: proxy.data.flowing.clear() or data)
        sender.fill(*everything)
        receiver.expect("a", *everything)
        sender.send("a", proxy.address, *everything)
        sender.ready("a")
        until(lambda: not proxy.data.flowing.is_set() and receiver.run(first_byte_has_landed))
        receiver.on("a", "cancel")
        assert outcomes("a", sender, receiver) == ("cancelled", "cancelled")
        receiver.poison()
        proxy.data.flowing.set()
        move(sender, receiver, "b", [0], [31], 16, seed=1, to=proxy.address)
        assert receiver.holds_only(([31], 16, 1))
        assert len(proxy.data.connections) == 1


def test_a_bit_that_flips_on_the_wire_is_caught_by_checksums(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC, checksum=True)
    with Proxy(receiver) as proxy:
        begin(sender, receiver, "a", to=proxy.address)
        proxy.data.on_bytes = after_bytes(100, lambda data: data[:-1] + bytes([data[-1] ^ 1]))
        sender.ready("a", [3])
        until(lambda: receiver.metric("kvxfer_bytes_total") == 2 * LAYER_BYTES)
        sender.ready("a", [1, 2])
        assert outcomes("a", sender, receiver) == ("checksum", "checksum")
        assert "layer 3 " in receiver.on("a", "error").message
        move(sender, receiver, "b", seed=1, to=proxy.address)


def test_the_data_port_admits_only_a_token_that_the_link_gave_and_only_once(ends):
    sender, receiver, proxy = ends
    move(sender, receiver, "a", to=proxy.address)
    for token in bytes(16), bytes(proxy.data.seen[:16]):
        with socket.create_connection(("127.0.0.1", receiver.run(data_port)), PATIENCE) as stream:
            stream.sendall(token)
            assert stream.recv(16) == b""
    assert receiver.holds_only((DST, TOKENS))
    move(sender, receiver, "b", SRC, seed=1, to=proxy.address)
