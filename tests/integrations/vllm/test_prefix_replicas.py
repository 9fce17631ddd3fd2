"""Two plain replicas of unlike shapes share prefixes. The last test changes their weights."""

import os
import signal
from contextlib import contextmanager
from functools import partial

import pytest

from tests.harness.endpoints import freeze
from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask,
    ask_all,
    close_to,
    completion,
    send,
)
from tests.vllm_rig.servers import (
    BY_TOKEN,
    tiny,
    wait_until,
)
from tests.vllm_rig.sharing import (
    assert_chat_is_computed_once,
    linked,
    replicas,
    sharing,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
LORA = ("--enable-lora", "--max-lora-rank", 8)


@pytest.fixture(scope="module")
def engines():
    """The second has two ranks and larger blocks."""
    make = partial(sharing, "kv_both", *BY_TOKEN, *LORA)
    with linked(replicas(make, partial(make, "-tp", 2, "--block-size", 64))) as both:
        yield both


@pytest.fixture(autouse=True)
def no_block_stays_pinned(engines):
    yield
    for engine in engines:
        engine.wait_until_empty()


def test_they_take_turns_in_a_chat(engines):
    assert_chat_is_computed_once(engines, engines, engines[1], block=64)

    def total(direction):
        return sum(e.metric("kvxfer_prefix_tokens_total", direction=direction) for e in engines)

    wait_until(lambda: total("served") == total("fetched") > 0, "both count the same tokens")


def test_only_the_same_salt_shares(engines):
    holder, fetcher = engines
    ask(holder, body := completion(200, cache_salt="ours"))
    for salt, loaded in (({"cache_salt": "theirs"}, 0), ({"cache_salt": None}, 0), ({}, 192)):
        counts = Counts(fetcher)
        ask(fetcher, body | salt)
        assert counts.loaded == loaded


def test_the_samples_of_a_prompt_fetch_it_once(engines):
    holder, fetcher = engines
    expected, counts = ask(holder, body := completion(200)), Counts(fetcher)
    assert ask_all(fetcher, [body] * 4) == close_to(expected * 4)
    assert counts.loaded == 192


def test_a_prompt_whose_log_probabilities_are_wanted_is_computed(engines):
    holder, fetcher = engines
    expected, counts = ask(holder, body := completion(100, echo=True)), Counts(fetcher)
    assert ask(fetcher, body) == close_to(expected) and counts.computed == 100


def test_a_paused_holder_refuses_at_once_and_an_emptied_one_is_not_asked(engines):
    fetcher, holder = engines
    bodies = completion(200), completion(200)
    expected = [ask(holder, body) for body in bodies]
    refused, failed = fetcher.lookups("refused"), fetcher.lookups("failed")
    holder.post("/pause?mode=keep&clear_cache=false")
    assert ask(fetcher, bodies[0]) == close_to(expected[0])
    holder.post("/resume")
    holder.post("/reset_prefix_cache")
    ask(holder, marker := completion(200))  # which is announced after the withdrawals
    counts = Counts(fetcher)
    assert ask(fetcher, bodies[1]) == close_to(expected[1]) and counts.loaded == 0
    fetched = fetcher.lookups("fetched")
    ask(fetcher, marker)
    wait_until(lambda: fetcher.lookups("fetched") > fetched, "the look-ups show")
    assert (fetcher.lookups("refused"), fetcher.lookups("failed")) == (refused + 1, failed)


def test_an_adapter_shares_by_its_content_and_not_by_its_name_alone(engines):
    holder, fetcher = engines
    for name, seed, loaded in (("same", 0, 192), ("other", 1, 0)):
        for engine, path in ((holder, tiny("adapter")), (fetcher, tiny("adapter", seed))):
            engine.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
        ask(holder, plain := completion(200))
        ask(holder, body := plain | {"model": name})
        counts = Counts(fetcher)
        assert ask(fetcher, body) == alone(fetcher, body) and counts.loaded == loaded
    assert fetcher.said("a prefix did not come", "adapter")
    counts = Counts(fetcher)
    assert ask(fetcher, plain) == alone(fetcher, plain) and counts.loaded == 192


@contextmanager
def fetch_under_way(holder, fetcher):
    """The fetcher has its blocks and has asked, but the holder's workers do not run."""
    expected = ask(holder, body := completion(200))
    workers = holder.workers()
    for pid in workers:
        freeze(pid)
    try:
        call = send(fetcher, body)
        wait_until(lambda: fetcher.holds_blocks, "the fetch has begun")
        yield
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
    assert answer(call) == close_to(expected)


def test_a_server_that_is_fetching_can_pause_and_clear_its_cache(engines):
    fetcher, holder = engines
    counts = Counts(fetcher)
    with fetch_under_way(holder, fetcher):
        fetcher.post("/pause?mode=keep")
        fetcher.post("/resume")
    assert counts.computed == 200


def test_a_server_whose_blocks_are_pinned_can_reset_its_prefix_cache(engines):
    holder, fetcher = engines
    expected, workers = ask(holder, body := completion(200)), fetcher.workers()
    holder.wait_until_empty()
    for pid in workers:
        freeze(pid)
    try:
        call = send(fetcher, body)
        wait_until(lambda: holder.holds_blocks, "the blocks are pinned")
        holder.post("/reset_prefix_cache?reset_running_requests=true")
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
    assert answer(call) == close_to(expected) and not holder.said("Failed to reset")


def test_other_weights_share_nothing(engines):
    fetcher, holder = engines
    ask(holder, before := completion(200))
    with holder.stalled():
        streaming = send(holder, (mixed := completion(300)) | {"max_tokens": 1})
        wait_until(lambda: holder.holds_blocks, "its first chunk is computed")
        holder.rpc("reload_weights", weights_path=str(tiny("dense", seed=1)))
    answer(streaming)
    counts = Counts(fetcher)
    assert ask(fetcher, before) == alone(fetcher, before)
    ask(holder, after := completion(200))
    assert ask(fetcher, after) == alone(fetcher, after) and counts.loaded == 0
    assert fetcher.said("no prefix is fetched from", "weights")

    # What two models have computed is not offered as the new one's, even by a later request.
    ask(holder, mixed)
    fetcher.rpc("reload_weights", weights_path=str(tiny("dense", seed=1)))
    counts = Counts(fetcher)
    assert ask(fetcher, mixed) == alone(fetcher, mixed) and counts.loaded == 256
