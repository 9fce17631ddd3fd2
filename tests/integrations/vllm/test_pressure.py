"""Real engines that are short of blocks, slots or peers neither stall nor hoard."""

import socket
from contextlib import ExitStack, closing

import pytest

from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask,
    completion,
    halves,
    in_turn,
    send,
    status,
    together,
    tokens,
)
from tests.vllm_rig.servers import Engine, serving, tiny, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
# Each pool fits one prompt of 250 tokens.
SMALL = ("--num-gpu-blocks-override", 12, "--max-model-len", 320)


@pytest.fixture(scope="module")
def engines():
    """Their leases outlast every test, so what is freed here is not freed by a timeout."""
    with serving(*(Engine(tiny("dense"), "kv_both", *SMALL, timeout=3600) for _ in "ab")) as both:
        yield both


@pytest.fixture(autouse=True)
def no_block_stays_held(engines):
    yield
    for engine in engines:
        engine.wait_until_empty()


def wait_until_queued(engine, count=1):
    wait_until(lambda: engine.metric("vllm:num_requests_waiting") >= count, "requests wait")


def test_a_decode_gives_back_blocks_for_which_prefill_has_no_room(engines):
    prefill, decode = engines
    bodies = completion(250), completion(250)
    expected, counts = [alone(decode, body) for body in bodies], Counts(decode)
    (prefill_a, decode_a), (prefill_b, decode_b) = (halves(body, prefill) for body in bodies)
    b = send(decode, decode_b)
    wait_until(lambda: decode.holds_blocks, "decode has taken B")
    a = send(decode, decode_a)
    wait_until_queued(decode, 2)
    ask(prefill, prefill_a)
    ask(prefill, prefill_b)
    assert [answer(a), answer(b)] == expected
    assert (counts.loaded, counts.computed) == (2 * 249, 2)


def test_two_servers_whose_pools_are_full_of_caches_for_each_other_both_serve(engines):
    bodies = completion(250), completion(250)
    expected = [alone(engines[0], body) for body in bodies]
    pairs = [halves(body, engine) for body, engine in zip(bodies, engines, strict=True)]
    for engine, (for_prefill, _) in zip(engines, pairs, strict=True):
        ask(engine, for_prefill)
    calls = [send(engine, pair[1]) for engine, pair in zip(engines[::-1], pairs, strict=True)]
    assert list(map(answer, calls)) == expected


def test_an_unclaimed_cache_gives_way_and_a_late_decode_computes_its_prompt(engines):
    prefill, decode = engines
    bodies = completion(150), completion(250)
    expected = [alone(decode, body) for body in bodies]
    for_prefill, late = halves(bodies[0], prefill)
    ask(prefill, for_prefill)
    assert answer(in_turn(prefill, decode, bodies[1])) == expected[1]
    counts = Counts(decode)
    assert ask(decode, late) == expected[0]
    assert (counts.loaded, counts.computed) == (0, 150)


def test_unclaimed_caches_keep_at_most_half_of_an_idle_pool(engines):
    prefill, decode = engines
    pairs = [halves(completion(150), prefill) for _ in range(2)]
    for for_prefill, _ in pairs:
        ask(prefill, for_prefill)
    wait_until(lambda: 0 < prefill.metric("vllm:kv_cache_usage_perc") < 0.5, "the older one goes")
    counts = Counts(decode)
    ask(decode, pairs[1][1])
    assert counts.loaded == 149


@pytest.mark.parametrize("held", ["unclaimed", "claimed", "a load"])
def test_a_server_pauses_whatever_it_holds_and_serves_afterwards(engines, held):
    prefill, decode = engines
    expected = alone(decode, body := completion(100))
    for_prefill, for_decode = halves(body, prefill)
    paused = decode if held == "a load" else prefill
    with ExitStack() as stack:
        if held == "claimed":
            stack.enter_context(decode.stalled())
            stack.enter_context(closing(send(decode, completion(300))))
            wait_until(lambda: decode.holds_blocks, "decode is full")
            for_prefill, for_decode = halves(completion(300), prefill)
        if held != "unclaimed":
            stack.enter_context(closing(send(decode, for_decode)))
            wait_until_queued(decode)
        if held != "a load":
            ask(prefill, for_prefill)
        paused.post("/pause?mode=abort&clear_cache=true")
    paused.post("/resume")
    assert answer(in_turn(prefill, decode, body)) == expected


def test_a_request_that_decode_refuses_frees_all_its_prompts_and_samples(engines):
    prefill, decode = engines
    for_prefill, for_decode = halves(
        completion([tokens(20), tokens(20)], n=2, temperature=1), prefill
    )
    ask(prefill, for_prefill)
    wait_until(lambda: prefill.holds_blocks, "blocks are held")
    assert status(decode, for_decode | {"max_tokens": 5000}) == 400


@pytest.mark.parametrize("route", [in_turn, together])
def test_the_samples_of_a_prompt_share_one_copy_of_it(engines, route):
    prefill, decode = engines
    body = completion(130, n=4, temperature=1, seed=1)
    expected, counts = alone(decode, body), Counts(decode)
    assert answer(route(prefill, decode, body)) == expected
    assert (counts.loaded, counts.hit, counts.computed) == (129 + 3, 3 * 128, 4)


@pytest.mark.parametrize("fields", [{}, {"echo": True}], ids=["plain", "prompt logprobs"])
def test_a_silent_prefill_does_not_stall_other_requests(engines, fields):
    _, decode = engines
    with socket.create_server(("127.0.0.1", 0)) as silent:
        _, for_decode = halves(completion(100, **fields), decode)
        for_decode["kv_transfer_params"]["remote_port"] = silent.getsockname()[1]
        silent.settimeout(60)
        with closing(send(decode, for_decode)), silent.accept()[0] as question:
            assert ask(decode, completion(10))
            question.recv(4096)
            with pytest.raises(BlockingIOError):  # decode has not given up on it yet
                question.recv(1, socket.MSG_DONTWAIT)


def test_prompt_logprobs_are_computed_by_decode_and_hold_nothing(engines):
    expected = alone(engines[1], body := completion(100, echo=True))
    assert answer(in_turn(*engines, body)) == expected


def test_an_unclaimed_cache_gives_way_to_a_loaded_request_that_lacks_one_more_block(engines):
    prefill, both = engines
    expected = alone(both, body := completion(6 * 32 + 1))
    for_prefill, for_decode = halves(body, prefill)
    decoding = send(both, for_decode)
    wait_until(lambda: both.holds_blocks, "the load has its six blocks")
    ask(both, halves(completion(150), both)[0])
    ask(prefill, for_prefill)
    assert answer(decoding) == expected
