"""Finding a peer through names that change, and proxies that stall or hang up."""

import socket
import threading

import pytest

from kvxfer import Network, TransferError
from kvxfer.control import dial_attempt
from kvxfer.control.address import parse_address
from kvxfer.transport import tcp
from tests.endpoint.faults.proxy import HOST, Proxy
from tests.endpoint.faults.support import (
    DST,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    begin,
    capture_log,
    log_text,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import PATIENCE, until

pytestmark = on("tcp")
NAME, HANGS = "decode.test", "hangs"
PATIENT = Network(peer_timeout=NEVER, tcp_streams=1)
SECRET, OTHER = "the secret of this cluster", "the secret of another one"


def point_name(end, answer):
    """Have NAME give these addresses. With none it is unknown, and with HANGS nothing comes."""
    if not hasattr(end, "lookups"):
        end.lookups, real = 0, socket.getaddrinfo

        def getaddrinfo(host, *args, **kwargs):
            if host != NAME:
                return real(host, *args, flags=socket.AI_NUMERICHOST, **kwargs)
            found = end.answer
            end.lookups += 1
            if found == HANGS:
                threading.Event().wait(NEVER)
            if found == HANGS or not found:
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return [entry for ip in found for entry in real(ip, *args, **kwargs)]

        socket.getaddrinfo = getaddrinfo
    end.answer = answer


def lookups(end):
    return end.lookups


def port_of(receiver):
    return parse_address(receiver.address)[1]


def start(sender, receiver, to):
    sender.fill(SRC, TOKENS, 0)
    receiver.expect("a", DST, TOKENS, timeout=NEVER)
    sender.send("a", to, SRC, TOKENS, timeout=NEVER)
    sender.ready("a")


def arrives(sender, receiver):
    return outcomes("a", sender, receiver) == ("ok", "ok") and receiver.holds(DST, TOKENS, 0)


@pytest.mark.parametrize("before", [[HOST], [], HANGS], ids=["moved", "unknown", "unanswered"])
def test_a_waiting_transfer_follows_its_peers_name(cluster, before):
    sender, receiver = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC)
    sender.run(point_name, before)
    start(sender, receiver, f"{NAME}:{port_of(receiver)}")
    until(lambda: sender.run(lookups))
    sender.run(point_name, ["127.0.0.1"])
    assert arrives(sender, receiver)
    sender.close()  # which waits for no look-up


def test_every_address_of_a_name_is_tried_past_one_closed_one_silent_and_one_foreign(cluster):
    sender = cluster.sender(SPEC, network=PATIENT, secret=SECRET)
    receiver = cluster.receiver(SPEC, secret=SECRET)
    port = port_of(receiver)
    cluster.receiver(SPEC, listen=f"127.0.0.4:{port}", secret=OTHER)
    sender.run(point_name, ["127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.1"])
    with socket.create_server(("127.0.0.3", port)):
        move(sender, receiver, "a", to=f"{NAME}:{port}")


def test_a_wrong_secret_is_auth_though_another_address_is_closed(cluster):
    sender, receiver = cluster.sender(SPEC, secret=OTHER), cluster.receiver(SPEC, secret=SECRET)
    sender.run(point_name, ["127.0.0.1", HOST])
    start(sender, receiver, f"{NAME}:{port_of(receiver)}")
    assert sender.outcome("a") == "auth"


def swallow_first(relay, marked):
    """Drop the first bytes that are `marked`, and leave their connection open."""

    def on_bytes(data):
        if not marked(data):
            return data
        relay.on_bytes = bytes
        return b""

    relay.on_bytes = on_bytes


def test_a_peer_that_stalls_before_its_hello_is_dialed_again(cluster):
    sender, receiver = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC)
    with Proxy(receiver) as proxy:
        swallow_first(proxy.control, lambda data: b"hello" in data)
        start(sender, receiver, proxy.address)
        assert arrives(sender, receiver) and len(proxy.control.connections) >= 2


def test_a_stream_that_stalls_is_dialed_again(cluster):
    sender, receiver = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC)
    with Proxy(receiver) as proxy:
        swallow_first(proxy.data, bool)
        start(sender, receiver, proxy.address)
        assert arrives(sender, receiver) and len(proxy.data.connections) >= 2


def test_a_slow_peer_is_waited_for_and_keeps_one_connection(cluster):
    sender, receiver = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC)
    with Proxy(receiver) as proxy:
        proxy.control.flowing.clear()
        start(sender, receiver, proxy.address)
        until(lambda: len(proxy.control.connections) >= 2)
        proxy.control.flowing.set()
        assert arrives(sender, receiver)
        until(lambda: receiver.metric("kvxfer_peers") == 1)
        move(sender, receiver, "b", seed=1, to=proxy.address)


@pytest.mark.parametrize("secret", [None, SECRET], ids=["open", "secret"])
@pytest.mark.parametrize("port", ["control", "data"])
def test_a_proxy_that_hangs_up_is_dialed_until_its_backend_is_up(cluster, port, secret):
    sender, receiver = cluster.sender(SPEC, secret=secret), cluster.receiver(SPEC, secret=secret)
    with Proxy(receiver) as proxy:
        relay = getattr(proxy, port)
        relay.on_bytes = lambda _: relay.drop() or b""
        start(sender, receiver, proxy.address)
        until(lambda: len(relay.connections) > (24 if port == "control" else 2))
        assert not sender.on("a", "done")
        relay.on_bytes = bytes
        relay.drop()
        assert arrives(sender, receiver)


def give_streams_up_after(end, seconds):
    tcp._PATIENCE_SECONDS = seconds


def spend_tokens(end):
    end.end._endpoint._context.transports.usable["tcp"]._invited.clear()


def test_a_stream_that_stalls_once_its_token_is_spent_gets_another(cluster):
    sender, receiver = cluster.sender(SPEC, network=PATIENT), cluster.receiver(SPEC)
    sender.run(give_streams_up_after, NEVER)
    with Proxy(receiver) as proxy:
        proxy.data.on_bytes = lambda _: b""
        start(sender, receiver, proxy.address)
        until(lambda: proxy.data.seen)
        receiver.run(spend_tokens)
        proxy.data.on_bytes = bytes
        assert arrives(sender, receiver)


def test_a_data_port_that_stays_down_is_retryable_and_is_tried_while_a_transfer_waits(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    sender.run(give_streams_up_after, 0)
    with Proxy(receiver) as proxy:
        proxy.data.on_bytes = lambda _: proxy.data.drop() or b""
        with pytest.raises(TransferError, match=r"link_lost.*cannot reach the data port"):
            sender.api("connect", proxy.address)
        start(sender, receiver, proxy.address)
        until(lambda: len(proxy.data.connections) > 8)
        proxy.data.on_bytes = bytes
        assert arrives(sender, receiver)


def miss_refusals(end):
    """As when the listener hangs up before its greeting has left, which is a race."""
    for event, failure in list(dial_attempt._FAILURES.items()):
        if failure is dial_attempt.Failure.WRONG_MECHANISM:
            del dial_attempt._FAILURES[event]


@pytest.mark.parametrize("secrets", [(SECRET, None), (None, SECRET)], ids=["dialer", "listener"])
def test_a_secret_at_one_end_only_is_auth_even_if_the_listener_just_hangs_up(cluster, secrets):
    sender = cluster.sender(SPEC, secret=secrets[0])
    receiver = cluster.receiver(SPEC, secret=secrets[1])
    sender.run(miss_refusals)
    start(sender, receiver, receiver.address)
    assert sender.outcome("a") == "auth"


def test_a_name_that_never_resolves_is_logged_once_and_its_transfer_expires(cluster):
    sender = cluster.sender(SPEC)
    sender.run(capture_log)
    sender.run(point_name, [])
    sender.send("a", f"{NAME}:1", SRC, TOKENS, timeout=PATIENCE)
    until(lambda: sender.run(lookups) >= 3)
    sender.on("a", "renew", 0.01)
    assert sender.outcome("a") == "expired" and "cannot resolve" in sender.on("a", "error").message
    assert sender.run(log_text).count("trying again") == 1


def is_quiet(end, address):
    return end.end._endpoint._dialed.latest[address].connection.is_quiet


def test_a_new_send_does_not_wait_for_a_connection_that_has_gone_silent(cluster):
    options = {"network": Network(peer_timeout=20)}
    sender, old = cluster.sender(SPEC, **options), cluster.receiver(SPEC, **options)
    new = cluster.receiver(SPEC, listen=f"{HOST}:{port_of(old)}")
    sender.run(point_name, ["127.0.0.1"])
    begin(sender, old, "before", to=(to := f"{NAME}:{port_of(old)}"))
    old.freeze()
    sender.run(point_name, [HOST])
    until(lambda: sender.run(is_quiet, to))
    move(sender, new, "after", [4, 5, 6], to=to)
    old.thaw()
    sender.ready("before", range(1, SPEC.num_layers))
    assert outcomes("before", sender, old) == ("ok", "ok") and old.holds(DST, TOKENS, 0)
    until(lambda: sender.metric("kvxfer_peers") == 1)


def test_nor_does_a_new_receive(cluster):
    old = cluster.sender(SPEC, listen="127.0.0.1:0")
    new = cluster.sender(SPEC, listen=f"{HOST}:{port_of(old)}")
    receiver, source = cluster.receiver(SPEC), f"{NAME}:{port_of(old)}"
    receiver.run(point_name, ["127.0.0.1"])
    receiver.api("connect", source)
    old.freeze()
    receiver.run(point_name, [HOST])
    until(lambda: receiver.run(is_quiet, source))
    receiver.expect("a", DST, TOKENS, source=source)
    new.fill(SRC, TOKENS, 0)
    new.send("a", None, SRC, TOKENS)
    new.ready("a")
    assert arrives(new, receiver)
