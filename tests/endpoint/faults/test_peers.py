"""Peers that die, fall silent or restart, and ends that drain or break inside."""

import os
import signal
import time
import urllib.error
import urllib.request

import pytest

from kvxfer import Network
from kvxfer.daemon.web import WebServer
from tests.endpoint.faults.support import (
    DST,
    EMULATED,
    NEVER,
    PROMISED,
    SECOND,
    SPEC,
    SRC,
    TOKENS,
    WITHOUT_NIC,
    begin,
    move,
    on,
    outcomes,
    resources,
    timed,
)
from tests.harness.endpoints import until

PATIENT = Network(peer_timeout=NEVER)
LOST = ("peer_lost", "link_lost")  # whichever is noticed first
EITHER = pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])


@EITHER
@on("shm", "shm-ring", "tcp", "rdma", "cuda-ipc")
def test_a_killed_peer_fails_its_transfers_and_its_successor_works(
    cluster, victim, record_property
):
    ends = [cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC, network=PATIENT)]
    survivor, address = ends[1 - victim], ends[1].address
    begin(*ends, "old", seed=1)
    ends[victim].kill()
    outcome, seconds = timed(survivor.outcome, "old")
    record_property("seconds", seconds)
    assert outcome == "peer_lost" and seconds < PROMISED
    assert survivor.on("old", "error").retryable

    # On the same address, with a pool of another size, and so with other keys and offsets.
    ends[victim] = cluster.receiver(SPEC, 11, listen=address) if victim else cluster.sender(SPEC, 5)
    move(*ends, "new", seed=2)
    assert ends[1].holds_only((DST, TOKENS, 2))


@on("shm", "tcp")
def test_a_listener_that_restarts_unnoticed_gets_nothing_of_the_old_link(cluster):
    sender, old = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC)
    begin(sender, old, "old", seed=1)
    sender.freeze()
    old.kill()
    new = cluster.receiver(SPEC, listen=old.address)
    new.expect("old", [20, 21, 22], TOKENS, timeout=NEVER)  # as a router's replay might
    sender.thaw()
    sender.ready("old", [1, 2, 3])
    assert sender.outcome("old") == "peer_lost"
    move(sender, new, "new", seed=2)
    assert not new.on("old", "done") and new.holds_only((DST, TOKENS, 2))


@on("tcp")
def test_a_listening_sender_that_restarts_is_a_new_peer(cluster):
    old, receiver = cluster.sender(SPEC, listen="127.0.0.1:0"), cluster.receiver(SPEC, listen=None)
    receiver.api("connect", old.address)
    receiver.expect("old", DST, TOKENS, timeout=NEVER, source=old.address)
    old.kill()
    new = cluster.sender(SPEC, listen=old.address)
    assert receiver.outcome("old") == "peer_lost"
    new.fill(SRC, TOKENS)
    new.send("new", None, SRC, TOKENS)
    new.ready("new")
    receiver.expect("new", DST, TOKENS, source=old.address)
    assert outcomes("new", new, receiver) == ("ok", "ok") and receiver.holds(DST, TOKENS)


@EITHER
@on("shm", "tcp", "rdma")
def test_a_silent_peer_fails_after_peer_timeout_and_works_again_when_it_wakes(cluster, victim):
    networks = [PATIENT if index == victim else Network(peer_timeout=SECOND) for index in (0, 1)]
    ends = cluster.sender(SPEC, network=networks[0]), cluster.receiver(SPEC, network=networks[1])
    survivor = ends[1 - victim]
    begin(*ends, "a")
    ends[victim].freeze()
    outcome, seconds = timed(survivor.outcome, "a")
    assert outcome == "peer_lost" and seconds < SECOND + PROMISED
    assert f"silent for {SECOND:g} s" in survivor.on("a", "error").message
    ends[victim].thaw()
    assert ends[victim].outcome("a") in LOST
    until(lambda: not ends[0].metric("kvxfer_peers"))
    move(*ends, "b", seed=1)


@on("shm")
def test_an_idle_link_outlives_peer_timeout(cluster):
    brisk = Network(peer_timeout=1)
    sender, receiver = cluster.sender(SPEC, network=brisk), cluster.receiver(SPEC, network=brisk)
    begin(sender, receiver, "a")
    time.sleep(1.6)
    sender.ready("a", [1, 2, 3])
    assert outcomes("a", sender, receiver) == ("ok", "ok")


def flood(end, to, count):
    for number in range(count):
        end.send(f"flood-{number}", to, SRC, TOKENS, timeout=SECOND, tag=bytes(1024))
        end.ready(f"flood-{number}")


def flood_outcomes(end):
    return {end.outcome(id) for id in end.transfers if id.startswith("flood")}


@on("shm", "tcp", "rdma")
def test_a_stopped_peer_holds_up_neither_calls_nor_another_peer(cluster):
    sender = cluster.sender(SPEC, network=PATIENT)
    stopped, healthy = cluster.receiver(SPEC), cluster.receiver(SPEC, network=PATIENT)
    begin(sender, stopped, "stuck")
    stopped.freeze()
    sender.ready("stuck", [1, 2, 3])
    sender.run(flood, stopped.address, 300 if EMULATED else 5000)  # more than the sockets hold
    for seed in range(3):
        move(sender, healthy, str(seed), [4, 5, 6], seed=seed)
    assert sender.run(flood_outcomes) == {"expired"}
    move(sender, healthy, "after", [4, 5, 6])
    assert not sender.on("stuck", "done")


@WITHOUT_NIC
@EITHER
def test_draining_lets_four_finish_and_refuses_a_fifth(pair, victim):
    sender, receiver = pair
    draining = pair[victim]
    for number in range(4):
        begin(sender, receiver, str(number), [number], [number], 16, seed=number)
    assert draining.api("drain", 0.01) is False
    sender.send("fifth", receiver.address, SRC, TOKENS)
    assert sender.outcome("fifth") == "closed" and sender.on("fifth", "error").retryable
    for id in "0123":
        sender.ready(id, [1, 2, 3])
    assert draining.api("drain", 30) is True
    draining.api("close")
    for number in range(4):
        assert outcomes(str(number), sender, receiver) == ("ok", "ok")
        assert receiver.holds([number], 16, number)


def serve_health(end):
    end.web = WebServer("127.0.0.1:0", end.registry, end.end.status)
    return end.web.address


def healthz(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(f"http://{address}/healthz", timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


def break_a_handler(end):
    end.end._endpoint.reactor.soon(lambda: 1 / 0)


def stop_the_loop(end):
    end.end._endpoint.reactor.soon(end.end._endpoint.reactor.loop.stop)


@on("shm", "tcp")
@EITHER
@pytest.mark.parametrize("harm", [break_a_handler, stop_the_loop])
def test_a_dying_background_thread_fails_its_transfers_and_healthz(pair, victim, harm):
    sender, receiver = pair
    broken = pair[victim]
    web = broken.run(serve_health)
    begin(sender, receiver, "a")
    assert healthz(web) == 200
    broken.run(harm)
    assert outcomes("a", sender, receiver) == ("internal", "internal")
    assert healthz(web) == 503 and pair[1 - victim].api("healthy")
    sender.send("b", receiver.address, SRC, TOKENS)
    assert sender.outcome("b") == "internal"
    until(lambda: not broken.run(resources)["channels"])
    broken.api("close")


def fork_a_sleeper(end):
    if pid := os.fork():
        return pid
    end.end.close()  # as its exit handlers would; the parent's end must not feel it
    time.sleep(100)
    os._exit(0)


@on("shm", "tcp")
@EITHER
def test_a_forked_child_neither_disturbs_its_parent_nor_hides_its_death(cluster, victim):
    ends = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC, network=PATIENT)
    begin(*ends, "a")
    child = ends[victim].run(fork_a_sleeper)
    try:
        move(*ends, "b", [4, 5, 6], [10, 11, 12])
        os.kill(ends[victim].process.pid, signal.SIGKILL)
        outcome, seconds = timed(ends[1 - victim].outcome, "a")
        assert outcome == "peer_lost" and seconds < PROMISED
        if victim:
            cluster.receiver(SPEC, listen=ends[1].address)  # the port is free too
    finally:
        os.kill(child, signal.SIGKILL)
