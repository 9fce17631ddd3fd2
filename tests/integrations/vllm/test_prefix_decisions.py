"""What a sharing server pins, when it gives that up, and what it takes from its settings."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvxfer import TransferError
from kvxfer.integrations.vllm.prefix_fetcher import PrefixFetcher
from kvxfer.integrations.vllm.prefix_holder import PrefixHolder
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import PrefixEnd, Step
from kvxfer.integrations.vllm.step_times import StepTimes
from tests.integrations.vllm.helpers import request


class Pool:
    num_gpu_blocks = 20

    def __init__(self):
        self.blocks = [SimpleNamespace(block_id=n, ref_cnt=0, is_null=False) for n in range(20)]

    def get_num_free_blocks(self):
        return sum(not block.ref_cnt for block in self.blocks)

    def touch(self, blocks, by=1):
        for block in blocks:
            block.ref_cnt += by

    def free_blocks(self, blocks):
        self.touch(blocks, -1)


@pytest.fixture
def rig():
    """A name is the first block, and each block has one token."""

    def find(name, count):
        return SimpleNamespace(
            num_tokens=count, blocks=[pool.blocks[name[0] :][:count]], adapter=None
        )

    def serves(id, first, count):
        ask = Mock(id=id, num_tokens=count)
        ask.name = bytes([first])
        holder.serve(ask, {})
        return not ask.refuse.called

    def plan(short=False, paused=False):
        holder.plan(step := Step(), short, paused)
        return step

    pool = Pool()
    holder = PrefixHolder(pool, find, num_workers=2)
    return SimpleNamespace(pool=pool, holder=holder, serves=serves, plan=plan)


def test_a_holder_pins_at_most_half_of_its_pool_and_of_its_free_blocks(rig):
    assert not rig.serves("too long", 0, 11)
    assert rig.serves("a", 0, 8) and rig.serves("the same blocks", 0, 8)
    assert not rig.serves("too many in all", 8, 3)
    rig.pool.touch(rig.pool.blocks[11:])  # for requests of its own
    assert not rig.serves("too many of the free", 8, 2) and rig.serves("b", 8, 1)


def test_blocks_stay_pinned_until_every_worker_has_ended(rig):
    assert rig.serves("a", 0, 4) and [move.tables for move in rig.plan().served] == [[[0, 1, 2, 3]]]
    rig.holder.update([PrefixEnd("a", TransferError("expired", "at one rank"))])
    assert rig.plan().recalled == ["a"] and rig.pool.get_num_free_blocks() == 16
    rig.holder.update([PrefixEnd("a", None)])
    assert rig.pool.get_num_free_blocks() == 20 and not rig.holder.busy


def test_a_holder_that_lacks_blocks_recalls_what_it_serves_and_refuses_more(rig):
    assert rig.serves("a", 0, 4) and rig.plan(short=True).recalled == ["a"]
    assert not rig.serves("b", 4, 1)
    assert rig.plan(paused=True).recalled == [] and rig.serves("after the pause", 4, 1)


def fetching(count):
    fetcher, requests = PrefixFetcher(Mock(), StepTimes(Mock())), []
    for number in range(count):
        requests.append(request(f"r{number}"))
        fetch = Mock(id=f"prefix/{number}", num_tokens=64, pending=False, hopeless=False)
        fetch.name = b"name"
        fetcher.add(requests[-1], fetch, {})
    assert fetcher.match(requests[0], 0) == 64
    start(fetcher, requests[0])
    assert [fetcher.match(each, 0) for each in requests[1:]] == [None] * (count - 1)
    return fetcher, requests


def start(fetcher, loading):
    fetcher.start(loading, list, 64)
    loading.status.name = "WAITING_FOR_REMOTE_KVS"


def test_requests_wait_for_one_fetch_of_their_prefix_and_never_for_a_second():
    fetcher, (first, second, third) = fetching(3)
    fetcher.update([], ["r0"])
    first.status.name = "RUNNING"
    fetcher.plan(Step(), frozen=False)
    assert fetcher.match(second, 0) == 64  # vLLM has not cached it, as with a state
    start(fetcher, second)
    assert fetcher.match(third, 0) == 64


def test_if_that_fetch_fails_all_of_them_compute():
    fetcher, (_, second) = fetching(2)
    fetcher.update([PrefixEnd("prefix/0", TransferError("expired", "late"), "r0")], ["r0"])
    assert fetcher.match(second, 0) == 0


def test_steps_that_overlap_are_timed_apart_and_a_load_is_not_charged_for_them():
    now, measured = [0.0], []
    times = StepTimes(lambda *sample: measured.append(sample), lambda: now[0])
    steps = [SimpleNamespace(num_scheduled_tokens=counts) for counts in ({"a": 99, "b": 1},) * 2]
    steps.append(SimpleNamespace(num_scheduled_tokens={"a": 1}))
    mark = times.mark()
    for step in steps:
        times.planned(step)
    for step in steps:
        now[0] += 2
        times.ended(step)
    assert measured == [(100, 2), (100, 2)] and times.since(mark) == 2


def test_a_peer_without_a_port_has_ours():
    peers = ["vllm.test", "::1", "127.0.0.2:7", "vllm.test:9"]
    settings = Settings.parse({"share_prefixes": True, "prefix_port": 9, "prefix_peers": peers})
    assert settings.prefix_addresses == ["vllm.test:9", "[::1]:9", "127.0.0.2:7"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"share_prefixes": "yes"}, "share_prefixes must be"),
        ({"share_prefixes": False, "prefix_port": 9}, "need share_prefixes"),
        ({"check_weights": False}, "needs check_weights"),
        ({"prefix_peers": "vllm.test:9"}, "must be a list"),
        ({"prefix_peers": ["vllm.test"]}, "needs a port"),
        ({"prefix_peers": ["http://vllm.test:9"]}, "in prefix_peers, .* is not an address"),
        ({"prefix_peers": ["192.0.2.1:9"]}, "list it in prefill_hosts"),
        ({"prefix_timeout": 0}, "prefix_timeout"),
    ],
)
def test_a_wrong_setting_stops_the_server(config, words):
    with pytest.raises(ValueError, match=words):
        Settings.parse({"share_prefixes": True} | config)
