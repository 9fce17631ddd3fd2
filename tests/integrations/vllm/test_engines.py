"""Real `vllm serve` processes behind the real `vllm-router`, with SmolLM2-135M-Instruct."""

import json
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from kvxfer.bench.ttft.servers import read
from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask,
    ask_all,
    chat,
    close_to,
    completion,
    halves,
    relayed,
    send,
    status,
    uncached,
)
from tests.vllm_rig.servers import SMOL, Engine, Router, serving, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
CHUNK = 64
ANIMALS = ["cat", "dog", "horse", "whale", "eagle", "snake", "tiger", "mouse"]


def story(sentences):
    """About 13 tokens a sentence."""
    return " ".join(f"On day {i} the keeper fed the {ANIMALS[i % 8]}." for i in range(sentences))


def received(engine):
    return engine.metric("kvxfer_bytes_total", direction="received")


@pytest.fixture(scope="module")
def rig():
    """`spare` is the second prefill, a decode whose policy is to fail, and the single engine."""
    engines = {
        "prefill": Engine(SMOL, "kv_producer", "--long-prefill-token-threshold", CHUNK),
        "decode": Engine(SMOL, "kv_consumer", policy="recompute"),
        "spare": Engine(SMOL, "kv_both"),
    }
    with serving(*engines.values()), Router([engines["prefill"]], engines["decode"]) as router:
        yield SimpleNamespace(**engines, router=router.wait())


@pytest.fixture(autouse=True)
def no_block_stays_held(rig):
    yield
    for engine in (rig.prefill, rig.decode, rig.spare):
        engine.wait_until_empty()


@pytest.fixture(scope="module")
def long(rig):
    """A prompt of several chunks, and a single engine's answer."""
    body = completion(story(32) + " On day 32 the keeper fed the")
    return body, alone(rig.spare, body)


def test_eight_at_once_equal_a_single_engine_and_decode_computes_no_prompt(rig):
    shared = story(8)
    bodies = [completion(f"{shared} The {animal} is known for") for animal in ANIMALS[:3]]
    bodies += [completion(story(24) + " In the end,")]
    bodies += [chat(f"{shared} Describe the {animal}.", stream=True) for animal in ANIMALS[4:]]
    salt = uncached({})
    expected = ask_all(rig.spare, [body | salt for body in bodies])
    assert len(set(expected)) > 40
    expected = close_to(expected)
    before = Counts(rig.decode)

    assert ask_all(rig.router, bodies) == expected
    assert before.computed == 8, "only each prompt's last token"
    assert before.loaded > 4 * CHUNK

    # Now both sides have the prompts in their prefix caches.
    before, prefill_before = Counts(rig.decode), Counts(rig.prefill)
    assert ask_all(rig.router, bodies) == expected
    assert before.computed == 8 and before.hit > 8 * CHUNK and 0 < before.loaded < 8 * 32
    assert prefill_before.hit > 8 * CHUNK

    for engine, direction in ((rig.prefill, "sent"), (rig.decode, "received")):
        engine.wait_until_empty()
        assert engine.metric("kvxfer_transfers_total", direction=direction, outcome="ok") >= 16
        assert engine.metric("kvxfer_transfer_seconds_count", direction=direction) >= 16
    assert received(rig.decode) == rig.prefill.metric("kvxfer_bytes_total", direction="sent") > 0


def test_a_prefix_that_only_prefill_has_is_sent_too(rig):
    body = uncached(completion(story(8) + " Then"))
    expected = close_to(ask(rig.prefill, body))
    before, prefill_before = Counts(rig.decode), Counts(rig.prefill)
    assert ask(rig.router, body) == expected
    assert prefill_before.hit >= CHUNK
    assert (before.computed, before.hit) == (1, 0)


def test_from_its_second_request_on_the_router_has_decode_waiting_while_prefill_computes(rig, long):
    with Router([rig.prefill], rig.decode) as router:
        router.wait()
        for first in (True, False, False):
            before, counts = received(rig.decode), Counts(rig.decode)
            with rig.prefill.stalled():
                connection = send(router, uncached(long[0]))
                wait_until(lambda: rig.prefill.holds_blocks, "prefill computes")
                if first:
                    assert not rig.decode.holds_blocks
                else:
                    wait_until(lambda: received(rig.decode) > before, "a chunk arrives")  # noqa: B023
            assert answer(connection) == long[1]
            assert counts.computed == 1
            rig.prefill.wait_until_empty()


def test_the_mooncake_dialect_is_served_too(rig):
    body, counts = uncached(completion(story(4))), Counts(rig.decode)
    with Router([rig.prefill], rig.decode, mooncake=True) as router:
        assert ask(router.wait(), body) == alone(rig.spare, body)
    assert counts.computed == 1


@pytest.mark.parametrize("header", [None, "the same for all"])
def test_a_router_may_relay_prefills_answer_whatever_its_clients_call_their_requests(rig, header):
    bodies = [uncached(completion(f"The {animal} is", header=header)) for animal in ANIMALS[:3]]
    bodies[2]["prompt"] = [bodies[2]["prompt"], "The sea is"]
    counts = Counts(rig.decode)
    for body, for_decode in [(body, relayed(rig.prefill, body)) for body in bodies[:2]]:
        assert for_decode["kv_transfer_params"]["remote_prefill_cached_tokens"] == 0
        assert ask(rig.decode, for_decode) == alone(rig.spare, body)
    assert counts.computed == 2
    assert ask(rig.decode, relayed(rig.prefill, bodies[2])) == alone(rig.spare, bodies[2])
    assert counts.computed == 4


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "The sea"}], "max_tokens": 2}),
        ("/inference/v1/generate", {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 2}}),
    ],
)
def test_the_other_apis_are_served_behind_the_router(rig, path, body):
    counts = Counts(rig.decode)
    assert rig.router.call("POST", path, body | {"model": str(SMOL)})[0] == 200
    assert counts.computed == 1 and counts.loaded


@pytest.mark.parametrize("mooncake", [True, False])
def test_the_responses_api_needs_a_transfer_id_and_without_one_is_computed_at_once(rig, mooncake):
    body = uncached({"model": str(SMOL), "input": "The sea is", "max_output_tokens": 2})
    counts = Counts(rig.decode)
    with Router([rig.prefill], rig.decode, mooncake=mooncake) as router:
        assert router.wait().call("POST", "/v1/responses", body)[0] == 200
    assert bool(counts.loaded) == mooncake
    rig.prefill.drop_held_caches()


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [504]},
        {"prompt": list(range(500, 533))},  # the second time, decode has all that would move
        {"prompt": ["The sea is", "A long time ago, in"], "n": 2, "temperature": 1, "seed": 1},
        {"prompt": "The sea is", "prompt_logprobs": 1},
    ],
    ids=["one token", "full hit", "several prompts and samples", "prompt logprobs"],
)
def test_unusual_requests_are_served(rig, fields):
    body = completion("", max_tokens=3) | fields
    expected = ask(rig.spare, uncached(body))
    for _ in range(2):  # to prompt logprobs, the router adds prefill's token in front
        assert ask(rig.router, body)[-len(expected) :] == close_to(expected)
    assert not rig.decode.metric("kvxfer_transfers_total", outcome="mismatch")


def test_called_together_the_cache_streams_and_survives_a_preemption(rig, long):
    body, expected = long
    before, bytes_before = Counts(rig.decode), received(rig.decode)
    preemptions = rig.prefill.metric("vllm:num_preemptions_total")
    for_prefill, for_decode = halves(uncached(body), rig.prefill)
    with rig.prefill.stalled():
        decoding = send(rig.decode, for_decode)
        prefilling = send(rig.prefill, for_prefill)
        wait_until(lambda: received(rig.decode) > bytes_before, "the first chunk arrives")
        rig.prefill.call("POST", "/reset_prefix_cache?reset_running_requests=true")

    assert answer(decoding) == expected
    assert read(prefilling)[0] == 200
    assert rig.prefill.metric("vllm:num_preemptions_total") == preemptions + 1
    assert rig.decode.metric("kvxfer_transfers_total", outcome="cancelled") >= 1
    assert before.computed == 1


@pytest.mark.parametrize("aborted", ["prefill", "decode"])
def test_an_abort_in_mid_transfer_leaves_no_block_held(rig, long, aborted):
    before = received(rig.spare)
    for_prefill, for_decode = halves(uncached(long[0]), rig.prefill)
    with rig.prefill.stalled():
        decoding = send(rig.spare, for_decode)
        prefilling = send(rig.prefill, for_prefill)
        wait_until(lambda: received(rig.spare) > before, "the first chunk arrives")
        if aborted == "prefill":
            prefilling.close()
            assert read(decoding)[0] == 500
        else:
            decoding.close()
        rig.spare.wait_until_empty()
    if aborted == "decode":
        assert read(prefilling)[0] == 200


def test_a_client_that_leaves_the_router_leaves_no_block_held(rig, long):
    with rig.prefill.stalled(), closing(send(rig.router, uncached(long[0]))):
        wait_until(lambda: rig.prefill.metric("vllm:kv_cache_usage_perc"), "prefill computes")
    rig.prefill.wait_until_empty()
    body = chat("Tell a long story.", stream=True, max_tokens=500, ignore_eos=True)
    with closing(send(rig.router, body)) as connection:
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data:")
        rig.prefill.wait_until_empty()


def test_prefill_holds_its_blocks_until_decode_refuses_the_request(rig):
    for_prefill, for_decode = halves(completion("The sea is"), rig.prefill)
    ask(rig.prefill, for_prefill)
    wait_until(lambda: rig.prefill.metric("vllm:kv_cache_usage_perc"), "blocks are held")
    assert status(rig.decode, for_decode | {"max_tokens": 5000}) == 400


def test_a_prompt_never_gets_the_cache_of_another(rig):
    body = completion("The capital of France is")
    for_prefill, for_decode = halves(body, rig.prefill)
    ask(rig.prefill, for_prefill | {"prompt": "The capital of Spain is"})
    assert ask(rig.decode, for_decode) == alone(rig.spare, body)
    assert rig.decode.metric("kvxfer_transfers_total", outcome="mismatch") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"transfer_id": {"a": 1}},
        {"remote_request_id": None},
        {"remote_host": None},
        {"remote_port": 1},
        {"remote_engine_id": "unknown"},
    ],
    ids=json.dumps,
)
def test_bad_request_fields_reach_the_failure_policy(rig, fields):
    body = completion("The sea is", max_tokens=2)
    _, for_decode = halves(body, rig.prefill)
    for_decode["kv_transfer_params"] |= fields
    assert ask(rig.decode, for_decode) == alone(rig.spare, body)
    assert status(rig.spare, for_decode) == 500


def test_two_prefills_feed_one_decode(rig):
    prefills = [rig.prefill, rig.spare]
    bodies = [completion(f"{animal.title()}s are animals that") for animal in ANIMALS[:4]]
    expected = close_to(ask_all(rig.spare, bodies))
    sent = [engine.metric("kvxfer_bytes_total", direction="sent") for engine in prefills]
    before = Counts(rig.decode)
    with Router(prefills, rig.decode, "--policy", "round_robin") as router:
        assert ask_all(router.wait(), bodies) == expected
    assert before.computed == 4
    for engine, count in zip(prefills, sent, strict=True):
        engine.wait_until_empty()
        assert engine.metric("kvxfer_bytes_total", direction="sent") > count


def test_a_killed_prefill_is_met_by_policy_and_serves_again_after_a_restart(rig, long):
    body, expected = long
    decodes = {engine: received(engine) for engine in (rig.decode, rig.spare)}
    with rig.prefill.stalled(), ExitStack() as stack:
        decoding = []
        for engine in decodes:
            for_prefill, for_decode = halves(uncached(body), rig.prefill)
            decoding.append(send(engine, for_decode))
            stack.enter_context(closing(send(rig.prefill, for_prefill)))
        wait_until(lambda: all(received(e) > n for e, n in decodes.items()), "both receive")
        rig.prefill.kill()
    rig.prefill.start()

    assert answer(decoding[0]) == expected
    assert read(decoding[1])[0] == 500
    for engine in decodes:
        lost = (
            engine.metric("kvxfer_transfers_total", outcome=r) for r in ("peer_lost", "link_lost")
        )
        assert sum(lost) == 1

    # The router has not been restarted, and still has what the first prefill told it.
    rig.prefill.wait()
    body, before = completion("After the storm, the"), Counts(rig.decode)
    assert ask(rig.router, body) == alone(rig.spare, body)
    assert before.computed == 1 and before.loaded > 0
