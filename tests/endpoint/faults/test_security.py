"""Who is let in, what a peer that is in can reach, and what its text can do."""

import os
import pickle

import pytest

from kvxfer import KVCache, Receiver, Sender
from kvxfer.control import auth
from tests.endpoint.faults.proxy import Proxy
from tests.endpoint.faults.script import FRAME, Script, table
from tests.endpoint.faults.support import (
    DST,
    SPEC,
    SRC,
    TOKENS,
    WITHOUT_NIC,
    capture_log,
    log_text,
    metrics_text,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import until

OLD, NEW, OTHER = "the old secret of this cluster", "the new secret of this cluster", "x" * 16


def refusal(sender, address, id="refused"):
    sender.send(id, address, SRC, TOKENS)
    assert sender.outcome(id) != "ok"
    return sender.on(id, "error")


@pytest.mark.parametrize("kind", [Sender, Receiver])
def test_listening_beyond_loopback_needs_a_secret_of_16_bytes(kind, monkeypatch):
    monkeypatch.delenv("KVXFER_SECRET", raising=False)
    cache = KVCache.allocate(SPEC, 1)
    with pytest.raises(ValueError, match=r"beyond loopback, needs a secret.*`insecure`"):
        kind(cache, listen="0.0.0.0:0")
    for secret in "fifteen bytes!!", "", [OLD, "short"], 12345678901234567890:
        with pytest.raises(ValueError, match="at least 16 bytes") as raised:
            kind(cache, listen="0.0.0.0:0", secret=secret)
        assert "fifteen" not in str(raised.value) and OLD not in str(raised.value)
    with pytest.raises(ValueError, match="at most two"):
        kind(cache, secret=[OLD, NEW, OTHER])


@WITHOUT_NIC
def test_a_wrong_secret_is_refused_and_counted_and_no_secret_is_ever_shown(cluster):
    receiver = cluster.receiver(SPEC, secret=OLD)
    friend, stranger = cluster.sender(SPEC, secret=OLD), cluster.sender(SPEC, secret=NEW)
    for end in receiver, friend, stranger:
        end.run(capture_log)
    error = refusal(stranger, receiver.address)
    assert error.reason == "auth" and "secret" in error.message and not error.retryable
    until(lambda: receiver.metric("kvxfer_refused_peers_total", reason="auth"))
    assert receiver.api("offers") == []
    move(friend, receiver, "a")
    assert "refused" in receiver.run(log_text)
    for end in receiver, friend, stranger:
        shown = f"{end.run(log_text)} {end.run(metrics_text)} {end.api('status')} {error}"
        assert "of this cluster" not in shown and OLD.encode().hex() not in shown


@on("tcp")
@pytest.mark.parametrize("secrets", [(OLD, None), (None, OLD)], ids=["dialer", "listener"])
def test_a_secret_at_one_end_only_is_refused(cluster, secrets):
    sender = cluster.sender(SPEC, secret=secrets[0])
    error = refusal(sender, cluster.receiver(SPEC, secret=secrets[1]).address)
    assert error.reason == "auth" and "secret" in error.message


def set_secret_in_environment(end, text):
    os.environ["KVXFER_SECRET"] = text


@on("tcp")
def test_every_step_of_a_rotation_works_by_argument_file_or_environment(cluster, tmp_path):
    (file := tmp_path / "secrets").write_text(f"{NEW}\r\n{OLD}\n\n")
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    steps = [(OLD, [NEW, OLD]), (file, OLD), (file, file), ([OLD, NEW], NEW.encode()), (None, file)]
    sender.run(set_secret_in_environment, NEW)
    for ours, theirs in steps:
        sender.start("Sender", SPEC, 32, cluster.path, secret=ours)
        receiver.start("Receiver", SPEC, 32, cluster.path, secret=theirs)
        move(sender, receiver, "a")
    sender.start("Sender", SPEC, 32, cluster.path, secret=[OLD, OTHER])
    receiver.start("Receiver", SPEC, 32, cluster.path, secret=NEW)
    assert refusal(sender, receiver.address).reason == "auth"


@on("tcp")
@pytest.mark.parametrize("secret", [None, OLD])
def test_a_secret_encrypts_the_control_channel_but_not_the_payload(cluster, secret):
    sender, receiver = cluster.sender(SPEC, secret=secret), cluster.receiver(SPEC, secret=secret)
    with Proxy(receiver) as proxy:
        move(sender, receiver, "a telling id", to=proxy.address)
    assert (b"a telling id" in proxy.control.seen) == (secret is None)
    assert OLD.encode() not in proxy.control.seen + proxy.data.seen
    assert receiver.run(first_row, DST[0]) in proxy.data.seen


def first_row(end, block):
    return end.cache.memory.array(0, "k")[block, 0].tobytes()


@on("tcp")
def test_a_default_end_is_on_loopback_and_refuses_and_counts_a_pickle(cluster):
    receiver = cluster.receiver(SPEC)
    assert receiver.address.startswith("127.0.0.1:")
    with Script(receiver.address) as script:
        script.socket.send(pickle.dumps({"type": "hello", "version": 1}))
        assert script.hear("bye")["reason"] == "protocol"
    assert receiver.metric("kvxfer_refused_peers_total", reason="protocol") == 1


@on("tcp")
def test_the_right_key_with_a_wrong_proof_is_refused_and_counted(cluster):
    receiver, (key,) = cluster.receiver(SPEC, secret=OLD), auth.load_keys(OLD)
    with Script(receiver.address, key.secure_dialer) as script:
        assert script.hello(SPEC, proof=key.proof(b"dial", bytes(16)))["reason"] == "auth"
        assert script.hello(SPEC, proof=key.proof(b"dial", script.link))["type"] == "hello"
    assert receiver.metric("kvxfer_refused_peers_total", reason="auth") == 1


def admit_anyone(end):
    auth.answer_zap = lambda request, keys: [*request[:2], b"200", b"", keys[0].public, b""]
    auth.Key.proves = lambda *_: True


@on("tcp")
def test_a_listener_that_admits_us_without_knowing_the_secret_is_told_nothing(cluster):
    sender, receiver = cluster.sender(SPEC, secret=OLD), cluster.receiver(SPEC, secret=OTHER)
    receiver.run(admit_anyone)
    assert "does not know our secret" in refusal(sender, receiver.address).message
    assert receiver.api("offers") == []


BLOCK_BYTES = SPEC.block_bytes // SPEC.num_layers
BAD_FRAMES = {
    "beyond the granted blocks": (0, 1, 2, 1, BLOCK_BYTES),
    "of the wrong length": (0, 1, 0, 2, 2 * BLOCK_BYTES + 1),
    "that is too long": (0, 1, 0, 2, 2**63),
    "for layers that we do not share": (4, 1, 0, 2, 2 * BLOCK_BYTES),
}


@on("tcp")
def test_a_peer_with_a_grant_can_write_nothing_outside_it(cluster):
    receiver = cluster.receiver(SPEC)
    for why, frame in BAD_FRAMES.items():
        receiver.expect(why, [4, 5], 32)
        with Script(receiver.address) as script:
            script.hello(SPEC)
            script.open_channel().offer(why, 32)
            assert "blocks" not in script.hear("grant")
            script.stream.sendall(FRAME.pack(1, *frame) + bytes(2 * BLOCK_BYTES + 1))
            assert receiver.outcome(why) == "protocol"
        assert why in receiver.on(why, "error").message.partition("(")[2]
        assert receiver.holds_only()


@on("tcp")
@pytest.mark.parametrize("block", [32, -1])
def test_a_block_number_from_a_peer_is_checked_against_its_pool(cluster, block):
    receiver = cluster.receiver(SPEC)
    with Script(receiver.address) as script:
        script.hello(SPEC)
        script.offer("a", 32, blocks=table([0, block]), upto=32, slot=0, generation=1)
        bye = script.hear("bye")
    assert bye["reason"] == "protocol" and f"block {block}," in bye["message"]


def foreign_mappings(end):
    with open("/proc/self/maps") as maps:
        fields = [line.split() for line in maps if "memfd:kvxfer" in line]
    own = os.fstat(end.cache.memory.shared.fd).st_ino
    return {f[5].removeprefix("/memfd:kvxfer-"): f[1] for f in fields if int(f[4]) != own}


@on("shm")
def test_a_receiver_maps_the_senders_pool_and_board_for_reading_only(pair):
    move(*pair, "a")
    expected = {"pool": "r--s", "progress": "r--s", "doorbells": "rw-s"}
    assert pair[1].run(foreign_mappings) == expected


@on("tcp")
def test_a_peers_text_stays_one_line_of_text_and_is_never_a_label(cluster):
    nasty = "marker\nERROR forged\x1b[2J%s%n{0}\u202e"
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    receiver.run(capture_log)
    receiver.expect(nasty, DST, TOKENS, tag="ours")
    sender.send(nasty, receiver.address, SRC, TOKENS, tag=nasty)
    assert outcomes(nasty, sender, receiver) == ("mismatch", "mismatch")

    receiver.expect("a", DST, TOKENS)
    with Script(receiver.address) as script:
        assert script.hello(SPEC, role=nasty)["reason"] == "mismatch"
        script.hello(SPEC)
        script.open_channel().offer("a", TOKENS)
        script.hear("grant")
        script.say("hangup", channel=1, cut=False, message=nasty)
        script.say("fail", id="a", reason=nasty, message=nasty * 10_000)
        assert receiver.outcome("a") == "internal"
        script.say("bye", reason=nasty, message=nasty)
        until(lambda: receiver.metric("kvxfer_peers") == 1)

    lines = [*receiver.run(log_text).splitlines(), receiver.on("a", "error").message]
    assert sum("marker" in line for line in lines) >= 6
    assert all(line.isprintable() and len(line) < 3000 for line in lines)
    assert not any(line.startswith("ERROR") for line in lines)
    assert "marker" not in receiver.run(metrics_text) + sender.run(metrics_text)
