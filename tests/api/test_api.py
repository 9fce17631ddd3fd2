"""The contract of each public call."""

import asyncio
import gc
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import CollectorRegistry

import kvxfer
from kvxfer import CacheGroup, CacheSpec, KVCache, Network, Receiver, Sender, TransferError
from kvxfer.control.address import advertised, format_address, parse_address
from tests.harness import pools
from tests.harness.endpoints import until

SPEC = CacheSpec(2, 2, 8, 16, "float16")


@pytest.fixture
def ends():
    registry = CollectorRegistry()
    source, target = KVCache.allocate(SPEC, 64), KVCache.allocate(SPEC, 64)
    pools.poison(target.memory)
    with (
        Sender(source, registry=registry) as sender,
        Receiver(target, registry=registry) as receiver,
    ):
        yield sender, receiver


def start(ends, name, block=0):
    sender, receiver = ends
    return sender.send(name, receiver.address, [block], 16), receiver.expect(name, [block], 16)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"blocks": [1, 64]}, "has block 64, but the pool has 0 to 63"),
        ({"blocks": [-1, 2]}, "has block -1"),
        ({"blocks": [2**32, 2]}, "has block 4294967296"),
        ({"blocks": [3, 3]}, "lists block 3 twice"),
        ({"blocks": [3, 3], "skip_tokens": 16}, "lists block 3 twice"),
        ({"blocks": [1]}, "has 1 entries, but 20 tokens in blocks of 16 need 2"),
        ({"blocks": [1.0, 2.0]}, "must be a sequence of integers"),
        ({"blocks": [9, 1]}, "block 9 is being written by another transfer"),
        ({"id": "held"}, "'held' is in use"),
        ({"id": 7}, "id must be 1 to 256 characters, not 7"),
        ({"num_tokens": 0}, "num_tokens must be an integer from 1"),
        ({"skip_tokens": 21}, "skip_tokens must be an integer from 0 to 20, not 21"),
        ({"timeout": float("nan")}, "timeout must be a positive"),
        ({"tag": 1.5}, "tag must be"),
        ({"source": "nowhere"}, "'nowhere' is not an address"),
    ],
)
def test_a_bad_expect_names_the_value_and_holds_nothing(ends, arguments, words):
    _, receiver = ends
    receiver.expect("held", [9], 16)
    with pytest.raises(ValueError, match=words):
        receiver.expect(**{"id": "a", "blocks": [1, 2], "num_tokens": 20} | arguments)
    receiver.expect("a", [1, 2, 3], 40)
    assert pools.holds_only(receiver.cache.memory)


def test_a_bad_send_or_ready_names_the_value(ends):
    sender, receiver = ends
    with pytest.raises(ValueError, match="needs `to`"):
        sender.send("a", blocks=[0], num_tokens=1)
    with pytest.raises(ValueError, match="has block 64"):
        sender.send("a", to=receiver.address, blocks=[64], num_tokens=1)
    (first, expected), (second, _) = start(ends, "a"), start(ends, "b", 1)
    first.ready(0)
    for call, words in [
        (lambda: first.ready(0), "layer 0 was announced twice"),
        (lambda: sender.ready(0, [second, first]), "layer 0 was announced twice"),
        (lambda: first.ready(2), "holds no layer 2"),
        (lambda: first.ready("1"), "layer must be an integer"),
        (lambda: expected.ready(1), "is a receiver's"),
        (lambda: sender.ready(1, [expected]), "only a sender's"),
        (lambda: sender.ready(1, first), "must be a list of Transfers"),
        (lambda: sender.ready(1, ["a"]), r"must be a list of Transfers, not \['a'\]"),
        (lambda: first.wait("1"), "timeout must be a number of seconds or None, not '1'"),
        (lambda: sender.drain("soon"), "timeout must be a number"),
        (lambda: sender.connect(None), "None is not an address"),
        (lambda: type(sender)(sender.cache, network={}), "network must be a Network, not dict"),
        (lambda: sender.cache.allocate(None, 4), "spec must be a CacheSpec"),
        (lambda: first.set_payload(b"x"), "has_payload=True"),
        (lambda: first.extend([0, 1], 20), "covers all its 16 tokens"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    second.ready(0)  # the failed batch announced nothing
    sender.ready(1, [first, second])
    first.wait(30), second.wait(30)
    first.ready(0)  # does nothing once it has ended
    with pytest.raises(ValueError, match="a retry takes a new one"):
        sender.send("a", receiver.address, [0], 16)


def test_groups_need_a_table_each():
    spec = CacheSpec(2, 1, 8, 16, "uint8", groups=[CacheGroup("a", [0]), CacheGroup("b", [1])])
    with Receiver(KVCache.allocate(spec, 32)) as receiver:
        for blocks, words in [
            ([0], "a table for each of the groups"),
            ({"a": [0]}, r"blocks\['b'\] is missing"),
            ({"a": [0], "b": [32]}, r"blocks\['b'\] has block 32"),
            ({"a": [0], "b": [0], "c": [0]}, "names the group 'c'"),
        ]:
            with pytest.raises(ValueError, match=words):
                receiver.expect("x", blocks, 16)


def test_wait_times_out_without_ending_the_transfer(ends):
    sent, expected = start(ends, "a")
    with pytest.raises(TimeoutError):
        expected.wait(0.01)
    assert not expected.done
    expected.cancel()
    for transfer in (sent, expected):
        with pytest.raises(TransferError) as failure:
            transfer.wait(30)
        assert failure.value.reason == "cancelled" and transfer.done


def test_transfers_can_be_awaited(ends):
    async def main():
        (sent, expected), (_, cancelled) = start(ends, "a"), start(ends, "b", 1)
        asyncio.get_running_loop().call_soon(lambda: [sent.ready(layer) for layer in (0, 1)])
        await asyncio.wait_for(asyncio.gather(sent, expected), 30)
        cancelled.cancel()
        with pytest.raises(TransferError):
            await cancelled
        return sent.done and expected.done

    assert asyncio.run(main())


def test_many_threads_share_the_ends_and_finished_names_each_transfer_once(ends):
    sender, receiver = ends
    ended = []

    def work(block):
        for number in range(25):
            pools.fill(sender.cache.memory, [block], 16, number)
            sent, expected = start(ends, f"{block}-{number}", block)
            sender.ready(1, [sent]), sent.ready(0)
            sent.wait(30), expected.wait(30)
            assert pools.holds(receiver.cache.memory, [block], 16, number)
            ended.extend(transfer.id for transfer in receiver.finished())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert len(ended) == len(set(ended)) == len(sender.finished()) == 200


def test_no_peer_is_an_error_that_names_the_address(ends):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = format_address(*unheard.getsockname())
        with pytest.raises(TransferError, match=f"nobody answered at {address}") as failure:
            ends[0].send("a", address, [0], 16, timeout=0.2).wait(30)
    assert failure.value.retryable


def test_a_port_in_use_is_named(ends):
    receiver = ends[1]
    with pytest.raises(kvxfer.SetupError, match=f"cannot listen on {receiver.address}: .*in use"):
        Receiver(receiver.cache, listen=receiver.address)
    with pytest.raises(kvxfer.SetupError, match="data port"):
        Receiver(receiver.cache, network=Network(data_port=parse_address(receiver.address)[1]))


def test_auto_says_what_it_chose_and_why_and_warns_of_a_slower_one(ends, tmp_path, caplog):
    sender, receiver = ends
    assert sender.connect(receiver.address)["transport"] == "shm"
    assert "slower" not in caplog.text
    with Sender(sender.cache, network=Network(socket_dir=str(tmp_path))) as elsewhere:
        peer = elsewhere.connect(receiver.address)
    assert peer["transport"] in ("tcp", "rdma") and "not shm: the peer is on another" in peer["why"]
    assert not list(tmp_path.iterdir())
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert any(f"{peer['transport']}, a slower transport" in line for line in warnings)


def test_a_named_transport_never_falls_back(ends):
    cache = ends[0].cache
    with pytest.raises(ValueError, match="needs a pool on a GPU"):
        Sender(cache, transport="cuda-ipc")
    with (
        Sender(cache, transport="shm") as sender,
        Receiver(cache, transport="tcp") as receiver,
        pytest.raises(TransferError, match=r"shm: (here|at the peer), it was set to tcp"),
    ):
        sender.send("a", receiver.address, [0], 16).wait(30)


def test_closing_fails_what_is_in_flight_and_leaves_nothing_behind():
    def resources():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    def use():
        cache = KVCache.allocate(SPEC, 4)
        with Sender(cache) as sender, Receiver(cache) as receiver:
            sent, _ = start((sender, receiver), "a")
            until(lambda: receiver.status()["transfers"][0]["state"] == "moving")
        assert (
            sent.error.reason == sender.send("b", receiver.address, [0], 1).error.reason == "closed"
        )
        sent.ready(0)

    use()
    before = resources()
    for _ in range(3):
        use()
    until(lambda: gc.collect() is None or all(map(int.__le__, resources(), before)))


@pytest.mark.parametrize("text", ["[2001:db8::7]:7100", "[fe80::1%eth0]:1", "a-b.example:65535"])
def test_addresses_round_trip(text):
    assert format_address(*parse_address(text)) == text


@pytest.mark.parametrize("text", ["2001:db8::7", "::1:80", "host", "host:65536", "a;b:1", ":80"])
def test_an_ambiguous_address_is_refused(text):
    with pytest.raises(ValueError, match="is not an address"):
        parse_address(text)


def test_a_wildcard_is_never_advertised():
    assert advertised("0.0.0.0", 7, None) == f"{socket.gethostname()}:7"
    assert advertised("::", 7, "2001:db8::7") == "[2001:db8::7]:7"
    assert advertised("127.0.0.1", 7, "front.example:9") == "front.example:9"
    with pytest.raises(ValueError, match="peers can reach"):
        advertised("0.0.0.0", 7, "0.0.0.0")


def test_the_exit_calls_a_subclasss_own_close():
    code = """
import kvxfer
class Logged(kvxfer.Sender):
    def close(self):
        print("healthy", self.healthy)
        super().close()
Logged(kvxfer.KVCache.allocate(kvxfer.CacheSpec(1, 1, 8, 4, "float16"), 1), "tcp")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("healthy True\n", "")
