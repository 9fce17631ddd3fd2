"""Real engines with shrunken current models, at unequal sizes of tensor and context parallelism."""

import uuid

import pytest

from tests.compatibility import released
from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask,
    completion,
    in_turn,
    status,
    together,
    tokens,
)
from tests.vllm_rig.servers import Engine, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
# What `--attention-backend` names. The rig's stand-ins keep the cache as these do.
BACKENDS = {
    "qwen3_next": "FLASHINFER",
    "nemotron_h": "TRITON_ATTN",
    "gemma4": "TRITON_ATTN",
    "mimo_v2": "TRITON_ATTN_DIFFKV",
    "one_head": "TRITON_ATTN",
}
# The first release describes a state, a split block and unequal K and V in other ways.
WITH_THE_FIRST_RELEASE = ("qwen3_next", "mimo_v2")


def engine(model, *flags, **options):
    flags = "--attention-backend", BACKENDS[model], "--enable-prefix-caching", *flags
    return Engine(tiny(model), "kv_both", *flags, **options)


def assert_moves(prefill, decode, lengths):
    for length, route in zip(lengths, [in_turn, together] * len(lengths), strict=False):
        expected, counts = alone(decode, body := completion(length)), Counts(decode)
        assert answer(route(prefill, decode, body)) == expected, length
        assert (counts.loaded, counts.computed) == (length - 1, 1)
    prefill.wait_until_empty()


def assert_hits_are_right(prefill, decode):
    """Decode can cache a loaded state only at the end of a block, of 32, 64 or 96 tokens here."""
    prompt, counts, prefills = [], Counts(decode), Counts(prefill)
    for more in (385, 192, 100):
        body = completion(prompt := prompt + tokens(more))
        assert answer(in_turn(prefill, decode, body)) == alone(prefill, body)
    assert counts.hit and prefills.hit and counts.computed == 3


def as_at_first(prefill, body):
    """Call prefill in the only dialect that the first release has, and return decode's request."""
    params = {
        "transfer_id": uuid.uuid4().hex,
        "remote_bootstrap_addr": f"http://127.0.0.1:{prefill.bootstrap_port}",
        "remote_engine_id": "kvxfer-dp0",
    }
    ask(prefill, body | {"kv_transfer_params": params | {"do_remote_decode": True}})
    return body | {"kv_transfer_params": params | {"do_remote_prefill": True}}


def assert_refused(prefill, decode, *words):
    assert status(decode, as_at_first(prefill, completion(70))) == 500
    assert decode.said("did not arrive", *words)


@pytest.mark.parametrize("model", ["qwen3_next", "nemotron_h", "gemma4", "mimo_v2"])
def test_one_rank_and_two_serve_each_other(model):
    first = [engine(model, path=released.tree())] if model in WITH_THE_FIRST_RELEASE else []
    with serving(engine(model), engine(model, "-tp", 2), *first) as (one, two, *first):
        for prefill, decode in ((one, two), (two, one)):
            assert_moves(prefill, decode, (2, 65, 130, 290))
            assert_hits_are_right(prefill, decode)
        for old in first:
            assert_moves_with_the_first_release(old, one)
            assert_refused(old, two, "--tensor-parallel-size", "a current kvxfer")


def assert_moves_with_the_first_release(old, new):
    for prefill, decode in ((old, new), (new, old)):
        expected, counts = alone(decode, body := completion(150)), Counts(decode)
        assert ask(decode, as_at_first(prefill, body)) == expected and counts.loaded == 149


def test_context_parallel_ranks_serve_and_are_served_at_any_interleave():
    """They find their tokens by vLLM's own slot mapping."""
    shapes = [()] + [("-tp", 2, "-dcp", 2, "--cp-kv-cache-interleave-size", n) for n in (1, 8)]
    with serving(*(engine("one_head", *flags) for flags in shapes)) as (whole, singles, runs):
        for prefill, decode in ((whole, singles), (singles, runs), (runs, whole), (singles, whole)):
            assert_moves(prefill, decode, (2, 9, 130, 290))
            assert_hits_are_right(prefill, decode)
