"""When a prefix is fetched, and what the two engines say to each other about it."""

import json
import sys
import threading

import pytest

from kvxfer import PrefixNames, PrefixSharing, TransferError
from tests.daemon.processes import run
from tests.harness.endpoints import until
from tests.prefixes.support import PROMPT


@pytest.fixture
def pair(fleet):
    here = fleet.here(timeout=60)
    (other := fleet.other(peers=here.address)).offer(160)
    here.wait_for(160)
    return here, other


def fetch_once(here, error=None, **options):
    (fetch := here.find()).start(0)
    fetch.finish(error and TransferError(error, "as the test says"), **options)


def test_an_idle_holder_is_woken_and_both_count_what_moved(fleet):
    woken = threading.Event()
    holder = fleet.here(on_news=woken.set)
    holder.offer(160)
    fetcher = fleet.here(peers=holder.address)
    fetcher.wait_for(160)
    woken.clear()
    (fetch := fetcher.find(32)).start(32)
    assert woken.wait(60)
    (ask,) = holder.sharing.asks()
    assert (ask.id, ask.name, ask.num_tokens) == (fetch.id, PrefixNames(PROMPT).name(160), 160)
    assert ask.answer(160) and ask.timeout <= fetch.timeout
    assert holder.metric("prefix_pinned_tokens") == 160
    with pytest.raises(ValueError, match="answered once"):
        ask.refuse()
    for _ in range(2):
        ask.finish(), fetch.finish()
    assert holder.metric("prefix_tokens_total", direction="served") == 128
    assert fetcher.metric("prefix_tokens_total", direction="fetched") == 128
    assert holder.metric("prefix_pinned_tokens") == 0 and fetcher.lookups("fetched") == 1


@pytest.mark.parametrize(("held", "outcome"), [(144, "evicted"), (None, "busy")])
def test_a_refusal_is_heard_at_once_and_costs_the_holder_no_rest(pair, held, outcome):
    here, other = pair
    (fetch := here.find()).start(0)
    assert not fetch.hopeless and other.answer(held) == (fetch.id, 160)
    until(lambda: fetch.hopeless)
    fetch.finish(TransferError("cancelled", "so we gave it up"))
    assert here.lookups("refused") == other.metric("prefix_asks_total", outcome=outcome) == 1
    assert here.longest() == 160


def test_a_holder_that_has_failed_is_left_alone(pair):
    here, _ = pair
    fetch_once(here, "mismatch")
    assert here.find() is None
    assert here.lookups("failed") == here.lookups("holder_unusable") == 1


def test_no_fetch_is_made_where_computing_has_been_quicker(pair):
    here, _ = pair
    here.sharing.computed(1000, 1.0)
    for _ in range(3):  # the first is not measured, as the workers connect in it
        fetch_once(here, seconds=0.2)
    assert here.find() is None and here.lookups("computing_quicker") == 1
    here.sharing.computed(10_000, 20.0)
    (fetch := here.find()).start(60)
    assert fetch.timeout == pytest.approx(60 + 100 * 0.002)


def test_a_holder_of_windows_or_states_says_how_much_it_can_serve(fleet, pair):
    here, longer = pair
    (shorter := fleet.other(workers="127.0.0.1:2", peers=here.address)).offer(96)
    until(lambda: sum(len(link.keys) for link in here.sharing._fleet.links.values()) == 16)
    for held, source, length in ((32, "127.0.0.1:2", 64), (0, None, 0)):
        fetch = here.find(confirm=True)
        assert longer.answer(held) == (None, 160) and fetch.pending
        assert shorter.answer(2 * held) == (None, 96)
        until(lambda: not fetch.pending)  # noqa: B023
        assert (fetch.num_tokens, fetch.source) == (length, [source] if source else [])
    fetch = here.find(confirm=True)
    longer.answer(128)
    until(lambda: not fetch.pending, 30, what="it waits for no peer that could not have more")
    assert fetch.name == PrefixNames(PROMPT).name(128)


def test_a_holder_whose_engine_hangs_is_waited_for_only_until_the_timeout(fleet):
    here = fleet.here(timeout=0.05)
    fleet.other(peers=here.address).offer(160)
    here.wait_for(160)
    fetch = here.find(confirm=True)
    until(lambda: not fetch.pending)
    assert fetch.num_tokens == 0 and here.lookups("failed") == 1


def test_a_limit_beyond_the_tokens_counts_as_all_of_them(pair):
    assert pair[0].sharing.find(PrefixNames(PROMPT[:100]), 0, 1000).num_tokens == 96


def test_bad_arguments_are_named_and_change_nothing(pair):
    here, _ = pair
    fetch, sharing = here.find(), here.sharing
    for call, words in [
        (lambda: PrefixSharing([], 16), "workers lists no address"),
        (lambda: PrefixSharing("127.0.0.1:1", 0), "block_size"),
        (lambda: PrefixSharing("127.0.0.1:1", 16, peers="no port"), "is not an address"),
        (lambda: PrefixSharing("127.0.0.1:1", 16, timeout=0), "timeout"),
        (lambda: sharing.offer([b"short"]), "names must be"),
        (lambda: sharing.withdraw(bytes(32)), "names must be"),
        (lambda: sharing.find(PROMPT, 0, 10), "names must be"),
        (lambda: sharing.computed(0, 1), "num_tokens"),
        (lambda: fetch.start(160), "skip_tokens"),
        (lambda: fetch.finish(RuntimeError()), "error must be"),
        (lambda: fetch.finish(seconds="1"), "seconds must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    fetch.start(0)
    with pytest.raises(ValueError, match="starts once"):
        fetch.start(0)


def test_after_close_nothing_is_found_and_no_thread_is_left(fleet):
    before = set(threading.enumerate())
    here = fleet.here()
    other = fleet.other(peers=here.address)
    other.offer(160)
    here.wait_for(160)
    here.close(), here.close(), here.offer(16)
    assert here.find() is None
    until(lambda: not other.num_peers())
    until(lambda: not {t for t in threading.enumerate() if "control" in t.name} - before)


def test_the_benchmark_of_look_ups():
    done = run("bench lookup --peers 3 --tokens 4096 --seconds 1 --json")
    (row,) = json.loads(done.stdout)["rows"]
    assert row["peers"] == 3 and row["kb_per_s"] > 0 and row["prompts_per_s"] > 0


@pytest.mark.parametrize("transport", ["shm", pytest.param("cuda-ipc", marks=pytest.mark.gpu)])
def test_the_example(transport):
    env = {"CUDA_VISIBLE_DEVICES": ""} if transport == "shm" else {}
    done = run("examples/shared_prefixes.py", command=[sys.executable], env=env)
    assert done.stdout.startswith(f"fetched 48 tokens over {transport}"), done.stderr
