"""Sliding windows in real engines whose caches move by token, as those of the GPU back ends do."""

import pytest

from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask,
    completion,
    halves,
    in_turn,
    together,
    tokens,
)
from tests.vllm_rig.servers import BY_TOKEN, Engine, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def engines():
    """By their block sizes. The window is 128 tokens."""
    sizes = (32, 64)
    flags = [(*BY_TOKEN, "--block-size", size) for size in sizes]
    with serving(*(Engine(tiny("window"), "kv_both", *each) for each in flags)) as started:
        yield dict(zip(sizes, started, strict=True))


def ask_again_with_less(prefill, decode, length, route=in_turn):
    """The same document with a shorter question. Returns decode's counts of the second."""
    first = tokens(length)
    for prompt in (first, first[: length // 64 * 64] + tokens(3)):
        expected, counts = alone(decode, body := completion(prompt)), Counts(decode)
        assert answer(route(prefill, decode, body)) == expected
    prefill.wait_until_empty()
    return counts


@pytest.mark.parametrize("route", [in_turn, together])
@pytest.mark.parametrize("length", [275, 287])
def test_the_block_in_which_a_window_begins_is_loaded_whole_and_then_serves_hits(
    engines, length, route
):
    counts = ask_again_with_less(engines[64], engines[32], length, route)
    assert (counts.hit, counts.loaded, counts.computed) == (256, 2, 1)


@pytest.mark.parametrize("length", [275, 310])
def test_a_block_of_which_prefill_has_only_a_part_stays_out_of_the_prefix_cache(engines, length):
    counts = ask_again_with_less(engines[32], engines[64], length)
    assert (counts.hit, counts.loaded, counts.computed) == (0, 258, 1)


@pytest.mark.parametrize(("ours", "theirs"), [(32, 64), (64, 32)])
@pytest.mark.parametrize("length", [2, 128, 129, 160, 161, 192, 193])
def test_a_window_arrives_wherever_it_begins(engines, ours, theirs, length):
    expected, counts = alone(engines[theirs], body := completion(length)), Counts(engines[theirs])
    assert answer(in_turn(engines[ours], engines[theirs], body)) == expected
    assert counts.loaded == length - 1


def test_loads_that_miss_do_not_wait_for_each_others_blocks(engines):
    """To compute a prompt takes more blocks than to load it, as only its window is loaded."""
    small = ("--num-gpu-blocks-override", 33, "--max-model-len", 320)
    prefill, body = engines[32], completion([tokens(300), tokens(300)])
    with Engine(tiny("window"), "kv_consumer", *BY_TOKEN, *small) as decode:
        expected = alone(decode.wait(), body)
        for_prefill, for_decode = halves(body, prefill)
        ask(prefill, for_prefill)
        prefill.drop_held_caches()
        assert ask(decode, for_decode) == expected
