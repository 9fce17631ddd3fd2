"""Prefill and decode are upgraded apart: old messages work, and new fields are passed over."""

import msgpack
import pytest

from kvxfer import CacheSpec, Network
from kvxfer.protocol import codec, messages
from tests.endpoint.faults.script import Script, recording
from tests.endpoint.faults.support import NEVER, SPEC, SRC, TOKENS, move, on

pytestmark = on("tcp")
RECORDED_SPEC = CacheSpec(2, 1, 4, 2, "uint8")
MAY_DIFFER = {"n", "version", "seconds", "waited", "wire", "message", "data"}


def says_at_least(ours, recorded):
    if not isinstance(recorded, dict):
        return ours == recorded
    return all(
        name in ours and (name in MAY_DIFFER or says_at_least(ours[name], value))
        for name, value in recorded.items()
    )


def replay(end, dialer):
    """Play the dialer's part byte for byte, and compare the end's with its predecessor's."""
    with Script(end.address) as script:
        for who, kind, data in recording(dialer):
            if kind == "frames" and who == dialer:
                script.stream.sendall(data)
            elif kind == "frames":
                for layer, frame in enumerate((data[:64], data[64:])):
                    end.ready("a", [layer])
                    assert script.read(len(frame)) == frame
            elif who == dialer:
                script.socket.send(data)
            else:
                heard = script.hear(kind)
                assert says_at_least(heard, msgpack.unpackb(data)), heard
                if "tokens" in heard.get("data", ()):
                    script.join(heard["data"])  # tokens are good only once


def test_a_receiver_serves_a_recorded_sender_of_version_1(cluster):
    network = Network(tcp_streams=1, peer_timeout=NEVER)
    receiver = cluster.receiver(RECORDED_SPEC, 4, network=network, checksum=True)
    receiver.expect("a", [3, 1, 0], 5, skip_tokens=1, timeout=NEVER, tag="t")
    receiver.api("reject", "b")
    replay(receiver, "sender")
    assert receiver.outcome("a") == "ok" and receiver.on("a", "payload") == b"first token"
    assert receiver.holds_only(([3, 1, 0], 5, 7, 1))


def test_a_sender_serves_a_recorded_receiver_of_version_1(cluster):
    network = Network(tcp_streams=1, peer_timeout=NEVER)
    sender = cluster.sender(RECORDED_SPEC, 4, network=network, checksum=True, listen="127.0.0.1:0")
    sender.fill([0, 2, 1], 5, 7)
    sender.send("a", None, [0, 2, 1], 5, timeout=NEVER, tag="t", has_payload=True)
    sender.on("a", "set_payload", b"first token")
    sender.api("reject", "b")
    replay(sender, "receiver")
    assert sender.outcome("a") == "ok"


def become_version(end, version, oldest):
    """A later release: it has more fields in every message."""
    messages.VERSION, messages.OLDEST_VERSION, encode = version, oldest, codec.encode

    def with_more(message):
        message = msgpack.unpackb(encode(message))
        if pool := message.get("pool"):
            message["pool"] = pool | {"novel": 1, "spec": pool["spec"] | {"novel": 1}}
        return encode(message | {"novel": {"field": [1.5, None]}})

    codec.encode = with_more


class Novel(messages.Message):
    id: int


def say_something_new(end):
    with end.end._endpoint.reactor:
        for each in end.end._endpoint._context.connections.values():
            each.connection.send(Novel(7))


def upgraded(cluster, newer, version, oldest):
    ends = cluster.sender(SPEC), cluster.receiver(SPEC)
    ends[newer].run(become_version, version, oldest)
    ends[newer].start(("Sender", "Receiver")[newer], SPEC, 32, cluster.path)
    return ends


@pytest.mark.parametrize("newer", [0, 1], ids=["sender", "receiver"])
def test_a_later_release_that_still_speaks_our_version_works(cluster, newer):
    ends = upgraded(cluster, newer, messages.VERSION + 1, messages.VERSION)
    move(*ends, "a")
    ends[newer].run(say_something_new)
    move(*ends, "b", seed=1)
    assert not ends[0].metric("kvxfer_reconnects_total")


@pytest.mark.parametrize("newer", [0, 1], ids=["sender", "receiver"])
def test_a_refusal_names_both_versions(cluster, newer):
    sender, receiver = upgraded(cluster, newer, 99, 98)
    sender.send("a", receiver.address, SRC, TOKENS)
    assert sender.outcome("a") == "protocol"
    message = sender.on("a", "error").message
    assert f"version {messages.VERSION}" in message and "version 99" in message
    assert receiver.metric("kvxfer_refused_peers_total", reason="protocol") == 1
