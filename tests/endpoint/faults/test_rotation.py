"""Rotating the secret of endpoints that keep running."""

import gc
import signal
import socket

from kvxfer.control.address import parse_address
from kvxfer.control.listener import Listener
from tests.daemon.processes import GEOMETRY, Daemon, error_of, run
from tests.endpoint.faults.support import SPEC, capture_log, log_text, move, on
from tests.endpoint.faults.test_security import NEW, OLD, refusal
from tests.harness.endpoints import until


@on("tcp")
def test_no_transfer_fails_whichever_end_sees_each_step_first(cluster, tmp_path):
    ours, theirs = tmp_path / "sender's", tmp_path / "receiver's"
    ours.write_text(OLD), theirs.write_text(OLD)
    sender, receiver = cluster.sender(SPEC, secret=ours), cluster.receiver(SPEC, secret=theirs)
    other_sender, other_receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    receiver.run(capture_log)
    move(sender, receiver, "before")
    both = f"# the new one first\n{NEW}\n{OLD}"
    for step, (file, text) in enumerate([(ours, both), (theirs, both), (ours, NEW), (theirs, NEW)]):
        file.write_text(text)
        other_sender.start("Sender", SPEC, 32, cluster.path, secret=ours)
        other_receiver.start("Receiver", SPEC, 32, cluster.path, secret=theirs)
        move(sender, receiver, f"open {step}")
        move(other_sender, receiver, f"accepted {step}")
        move(sender, other_receiver, f"dialed {step}")
    until(lambda: "again: it has 1" in (text := receiver.run(log_text)) or "one step" in text)
    move(sender, receiver, "after")
    other_sender.start("Sender", SPEC, 32, cluster.path, secret=OLD)
    assert refusal(other_sender, receiver.address).reason == "auth"
    assert "refused 127.0.0.1: auth" in receiver.run(log_text)


def knows_a_host(end):
    return any(any(each._hosts.values()) for each in gc.get_objects() if type(each) is Listener)


@on("tcp")
def test_a_peer_without_a_secret_is_logged_with_its_address(cluster):
    receiver = cluster.receiver(SPEC, secret=OLD)
    receiver.run(capture_log)
    with socket.create_connection(parse_address(receiver.address), 30, ("127.0.0.2", 0)) as peer:
        until(lambda: receiver.run(knows_a_host))
        peer.sendall(
            b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
        )  # ZMTP's greeting
        until(lambda: "refused 127.0.0.2: auth: it has no secret" in receiver.run(log_text))
    assert receiver.metric("kvxfer_refused_peers_total", reason="auth") == 1


def test_sighup_has_a_daemon_read_its_secret_again(tmp_path):
    (file := tmp_path / "secret").write_text(OLD)
    line = f"decode --listen 127.0.0.1:0 --metrics 127.0.0.1:0 {GEOMETRY} --max-block-num 4"
    decode = Daemon(line, "--secret-file", file)
    try:
        ask = f"status --to {decode.address}"
        assert 'kvxfer_refused_peers_total{reason="auth"} 0.0' in decode.get("/metrics")[1]
        decode.process.send_signal(signal.SIGHUP)
        decode.logged("again: it has 1 secret")
        file.write_text(NEW)
        decode.process.send_signal(signal.SIGHUP)
        decode.logged("replaced in one step")
        assert run(ask, env={"KVXFER_SECRET": NEW}).returncode == 0
        assert "secret" in error_of(run(ask, env={"KVXFER_SECRET": OLD}))
        assert decode.metric("kvxfer_refused_peers_total", reason="auth") >= 1
    finally:
        decode.close()
