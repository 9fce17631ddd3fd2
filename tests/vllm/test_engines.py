"""Real `vllm serve` processes behind the real `vllm-router`, with SmolLM2-135M-Instruct."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.vllm_rig import servers
from tests.vllm_rig.network import only_loopback
from tests.vllm_rig.servers import Engine, Router, StallingEngine, halves, read, text_of, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
COMPLETIONS = "/v1/completions"
CHUNK = 64
ANIMALS = ["cat", "dog", "horse", "whale", "eagle", "snake", "tiger", "mouse"]


def story(sentences):
    """About 13 tokens a sentence."""
    return " ".join(f"On day {i} the keeper fed the {ANIMALS[i % 8]}." for i in range(sentences))


def completion(prompt, **fields):
    return {"model": "model", "prompt": prompt, "max_tokens": 8, "temperature": 0, **fields}


def chat(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": "model", "messages": messages, "max_tokens": 8, "temperature": 0, **fields}


def uncached(body):
    return body | {"cache_salt": uuid.uuid4().hex}


def together(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(server.ask, bodies))


def counts(engine):
    sources = {"computed": "local_compute", "hit": "local_cache_hit"}
    found = {name: engine.prompt_tokens(source) for name, source in sources.items()}
    return found | {"loaded": engine.prompt_tokens("external_kv_transfer")}


def since(before, engine):
    return {name: count - before[name] for name, count in counts(engine).items()}


def received(engine):
    return engine.metric("kvxfer_bytes_total", direction="received")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """`spare` is the second prefill, a decode whose policy is to fail, and the single engine."""
    servers.install()
    logs = tmp_path_factory.mktemp("vllm")
    with only_loopback(), ExitStack() as stack:
        chunks = ("--long-prefill-token-threshold", CHUNK)
        engines = {
            "prefill": StallingEngine(logs / "prefill.log", *chunks),
            "decode": Engine(logs / "decode.log", "kv_consumer"),
            "spare": Engine(logs / "spare.log", "kv_both", policy="fail"),
        }
        for engine in [stack.enter_context(engine) for engine in engines.values()]:
            engine.wait()
        router = Router(logs / "router.log", [engines["prefill"]], engines["decode"])
        yield SimpleNamespace(**engines, router=stack.enter_context(router).wait(), logs=logs)


@pytest.fixture(autouse=True)
def no_block_stays_held(rig):
    yield
    for engine in (rig.prefill, rig.decode, rig.spare):
        engine.wait_until_empty()


@pytest.fixture(scope="module")
def long(rig):
    """A prompt of several chunks, and a single engine's answer."""
    body = completion(story(32) + " On day 32 the keeper fed the")
    return body, rig.spare.ask(uncached(body))


def test_eight_at_once_equal_a_single_engine_and_decode_computes_no_prompt(rig):
    shared = story(8)
    bodies = [completion(f"{shared} The {animal} is known for") for animal in ANIMALS[:3]]
    bodies += [completion(story(24) + " In the end,")]
    bodies += [chat(f"{shared} Describe the {animal}.", stream=True) for animal in ANIMALS[4:]]
    salt = uncached({})
    expected = together(rig.spare, [body | salt for body in bodies])
    assert len(set(expected)) > 4
    before = counts(rig.decode)

    assert together(rig.router, bodies) == expected
    first = since(before, rig.decode)
    assert first["computed"] == 8, "only each prompt's last token"
    assert first["loaded"] > 4 * CHUNK

    # Now both sides have the prompts in their prefix caches.
    before, prefill_before = counts(rig.decode), counts(rig.prefill)
    assert together(rig.router, bodies) == expected
    again = since(before, rig.decode)
    assert again["computed"] == 8 and again["hit"] > 8 * CHUNK and 0 < again["loaded"] < 8 * 32
    assert since(prefill_before, rig.prefill)["hit"] > 8 * CHUNK

    for engine, direction in ((rig.prefill, "sent"), (rig.decode, "received")):
        engine.wait_until_empty()
        assert engine.metric("kvxfer_transfers_total", direction=direction, outcome="ok") >= 16
        assert engine.metric("kvxfer_transfer_seconds_count", direction=direction) >= 16
    assert received(rig.decode) == rig.prefill.metric("kvxfer_bytes_total", direction="sent") > 0


def test_a_prefix_that_only_prefill_has_is_sent_too(rig):
    body = uncached(completion(story(8) + " Then"))
    expected = rig.prefill.ask(body)
    before, prefill_before = counts(rig.decode), counts(rig.prefill)
    assert rig.router.ask(body) == expected
    assert since(prefill_before, rig.prefill)["hit"] >= CHUNK
    loads = since(before, rig.decode)
    assert (loads["computed"], loads["hit"]) == (1, 0)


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
    assert [rig.router.ask(body), rig.router.ask(body)] == [rig.spare.ask(body)] * 2
    assert not rig.decode.metric("kvxfer_transfers_total", outcome="mismatch")


def test_called_together_the_cache_streams_and_survives_a_preemption(rig, long):
    body, expected = long
    before, bytes_before = counts(rig.decode), received(rig.decode)
    preemptions = rig.prefill.metric("vllm:num_preemptions_total")
    for_prefill, for_decode = halves(uncached(body), rig.prefill)
    with rig.prefill.stalled():
        decoding = rig.decode.open("POST", COMPLETIONS, for_decode)
        prefilling = rig.prefill.open("POST", COMPLETIONS, for_prefill)
        wait_until(lambda: received(rig.decode) > bytes_before, "the first chunk arrives")
        rig.prefill.call("POST", "/reset_prefix_cache?reset_running_requests=true")

    assert text_of(decoding) == expected
    assert read(prefilling)[0] == 200
    assert rig.prefill.metric("vllm:num_preemptions_total") == preemptions + 1
    assert rig.decode.metric("kvxfer_transfers_total", outcome="cancelled") >= 1
    assert since(before, rig.decode)["computed"] == 1


@pytest.mark.parametrize("aborted", ["prefill", "decode"])
def test_an_abort_in_mid_transfer_leaves_no_block_held(rig, long, aborted):
    before = received(rig.spare)
    for_prefill, for_decode = halves(uncached(long[0]), rig.prefill)
    with rig.prefill.stalled():
        decoding = rig.spare.open("POST", COMPLETIONS, for_decode)
        prefilling = rig.prefill.open("POST", COMPLETIONS, for_prefill)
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
    with rig.prefill.stalled(), closing(rig.router.open("POST", COMPLETIONS, uncached(long[0]))):
        wait_until(lambda: rig.prefill.metric("vllm:kv_cache_usage_perc"), "prefill computes")
    rig.prefill.wait_until_empty()
    body = chat("Tell a long story.", stream=True, max_tokens=500, ignore_eos=True)
    with closing(rig.router.open("POST", "/v1/chat/completions", body)) as connection:
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data:")
        rig.prefill.wait_until_empty()


def test_prefill_holds_its_blocks_until_decode_refuses_the_request(rig):
    for_prefill, for_decode = halves(completion("The sea is"), rig.prefill)
    rig.prefill.ask(for_prefill)
    wait_until(lambda: rig.prefill.metric("vllm:kv_cache_usage_perc"), "blocks are held")
    assert rig.decode.call("POST", COMPLETIONS, for_decode | {"max_tokens": 5000})[0] == 400


def test_a_prompt_never_gets_the_cache_of_another(rig):
    body = completion("The capital of France is")
    for_prefill, for_decode = halves(body, rig.prefill)
    rig.prefill.ask(for_prefill | {"prompt": "The capital of Spain is"})
    assert rig.decode.ask(for_decode) == rig.spare.ask(body)
    assert rig.decode.metric("kvxfer_transfers_total", outcome="mismatch") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"transfer_id": {"a": 1}},
        {"remote_bootstrap_addr": None},
        {"remote_bootstrap_addr": "http://127.0.0.1:1"},
        {"remote_engine_id": "unknown"},
    ],
    ids=json.dumps,
)
def test_bad_request_fields_reach_the_failure_policy(rig, fields):
    body = completion("The sea is", max_tokens=2)
    _, for_decode = halves(body, rig.prefill)
    for_decode["kv_transfer_params"] |= fields
    assert rig.decode.ask(for_decode) == rig.spare.ask(body)
    assert rig.spare.call("POST", COMPLETIONS, for_decode)[0] == 500


def test_two_prefills_feed_one_decode(rig):
    prefills = [rig.prefill, rig.spare]
    bodies = [completion(f"{animal.title()}s are animals that") for animal in ANIMALS[:4]]
    expected = together(rig.spare, bodies)
    sent = [engine.metric("kvxfer_bytes_total", direction="sent") for engine in prefills]
    before = counts(rig.decode)
    with Router(rig.logs / "router-2.log", prefills, rig.decode) as router:
        assert together(router.wait(), bodies) == expected
    assert since(before, rig.decode)["computed"] == 4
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
            decoding.append(engine.open("POST", COMPLETIONS, for_decode))
            stack.enter_context(closing(rig.prefill.open("POST", COMPLETIONS, for_prefill)))
        wait_until(lambda: all(received(e) > n for e, n in decodes.items()), "both receive")
        rig.prefill.kill()
    rig.prefill.start()

    assert text_of(decoding[0]) == expected
    assert read(decoding[1])[0] == 500
    for engine in decodes:
        lost = (
            engine.metric("kvxfer_transfers_total", outcome=r) for r in ("peer_lost", "link_lost")
        )
        assert sum(lost) == 1

    # The router has not been restarted, and still has what the first prefill told it.
    rig.prefill.wait()
    body, before = completion("After the storm, the"), counts(rig.decode)
    assert rig.router.ask(body) == rig.spare.ask(body)
    loads = since(before, rig.decode)
    assert loads["computed"] == 1 and loads["loaded"] > 0
