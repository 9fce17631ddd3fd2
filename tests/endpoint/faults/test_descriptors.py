"""An endpoint whose process runs out of file descriptors, and gets them back."""

import socket
import threading

import psutil
import pytest
from prometheus_client import CollectorRegistry

import kvxfer
from kvxfer import KVCache, Network, SetupError
from kvxfer.control.address import parse_address
from kvxfer.daemon.web import WebServer
from tests.endpoint.faults import scarcity
from tests.endpoint.faults.proxy import data_port
from tests.endpoint.faults.support import (
    DST,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    WITHOUT_NIC,
    capture_log,
    log_text,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import PATIENCE, until

TWO_STREAMS = Network(tcp_streams=2)


def leave_free(end, count):
    scarcity.leave_free(count)


def give_back(end):
    scarcity.give_back()


def held(end):
    return scarcity.held_by_process()


@WITHOUT_NIC
@pytest.mark.parametrize("starved", ["Sender", "Receiver"])
@pytest.mark.parametrize("dialer", ["Sender", "Receiver"])
def test_each_descriptor_of_a_first_transfer_may_be_the_one_too_many(cluster, starved, dialer):
    def options(kind):
        return {"network": TWO_STREAMS} | ({} if kind == dialer else {"listen": "127.0.0.1:0"})

    ends = {kind: cluster.start(kind, SPEC, 32, **options(kind)) for kind in ("Sender", "Receiver")}
    sender, receiver = ends.values()
    poor = ends.pop(starved)
    ((other_kind, other),) = ends.items()
    poor.run(capture_log)
    baseline = poor.run(held)

    def start(id, seed):
        sender.fill(SRC, TOKENS, seed)
        source = {"source": sender.address} if dialer == "Receiver" else {}
        receiver.expect(id, DST, TOKENS, timeout=NEVER, **source)  # raises if DST is still reserved
        sender.send(id, None if source else receiver.address, SRC, TOKENS, timeout=NEVER)
        sender.ready(id)

    def ended(id):
        return [end for end in (sender, receiver) if end.on(id, "done")]

    for free in range(40):
        id, logged = f"with {free}", len(poor.run(log_text))
        poor.run(leave_free, free)
        start(id, free)
        if free == 0 and starved != dialer:  # the dialer waits in the listener's queue
            until(lambda: scarcity.names_the_fix(poor.run(log_text)[logged:]))  # noqa: B023
            poor.run(give_back)
            assert outcomes(id, sender, receiver) == ("ok", "ok")
        elif error := until(lambda: ended(id))[0].on(id, "error"):  # noqa: B023
            assert error.reason == "limit" and scarcity.names_the_fix(error), error
            for end in sender, receiver:
                end.on(id, "cancel")
            assert set(outcomes(id, sender, receiver)) <= {"limit", "cancelled"}
            poor.run(give_back)
            until(lambda: not sender.metric("kvxfer_peers") + receiver.metric("kvxfer_peers"))
            start(f"after {free}", free)
            assert outcomes(f"after {free}", sender, receiver) == ("ok", "ok")
        else:
            assert outcomes(id, sender, receiver) == ("ok", "ok")
            assert free > 1 and receiver.holds(DST, TOKENS, free)
            return
        assert receiver.holds(DST, TOKENS, free)
        other.start(other_kind, SPEC, 32, cluster.path, **options(other_kind))
        until(lambda: poor.run(held) == baseline, what="all is given back")
    pytest.fail("no number of descriptors was enough")


def start_another(end, kind, free):
    """Return the error, or None if an endpoint has started and closed."""
    cache = KVCache.allocate(SPEC, 1)
    scarcity.leave_free(free)
    try:
        getattr(kvxfer, kind)(cache, listen="127.0.0.1:0", secret="x" * 16).close()
    except SetupError as error:
        return str(error)
    finally:
        scarcity.give_back()


@on("tcp")
@pytest.mark.parametrize("kind", ["Sender", "Receiver"])
def test_each_descriptor_of_a_new_endpoint_may_be_the_one_too_many(cluster, kind):
    process = cluster.start(kind, SPEC, 1, listen="127.0.0.1:0")
    baseline = process.run(held)
    for free in range(100):
        if not (error := process.run(start_another, kind, free)):
            break
        assert scarcity.names_the_fix(error)
    assert free and not error
    until(lambda: process.run(held) == baseline)


def serve_metrics(end):
    return WebServer("127.0.0.1:0", CollectorRegistry(), dict).socket.getsockname()[1]


@on("tcp")
def test_listeners_with_no_descriptor_rest_serve_their_peers_and_can_be_closed(pair):
    sender, receiver = pair
    receiver.run(capture_log)
    control_port = parse_address(receiver.address)[1]
    ports = control_port, receiver.run(data_port), receiver.run(serve_metrics)
    receiver.run(leave_free, 0)
    waiting = [socket.create_connection(("127.0.0.1", port), PATIENCE) for port in ports * 3]
    until(lambda: receiver.run(log_text).count("RLIMIT_NOFILE") == len(ports))

    # A thread that spins is always running or ready to, however loaded the host is.
    def at_rest():
        threads = psutil.Process(receiver.process.pid).threads()
        return all(psutil.Process(t.id).status() == psutil.STATUS_SLEEPING for t in threads)

    until(lambda: all(at_rest() for _ in range(5)), what="no thread spins")
    move(sender, receiver, "a")
    receiver.close()
    for each in waiting:
        each.close()


def python_threads(end):
    return threading.active_count()


@on("tcp")
def test_no_thread_that_set_a_channel_up_stays(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    before = [end.run(python_threads) for end in (sender, receiver)]
    move(sender, receiver, "a")
    until(lambda: [end.run(python_threads) for end in (sender, receiver)] == before)
