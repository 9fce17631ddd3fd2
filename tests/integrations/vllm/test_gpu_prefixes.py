"""Real engines on one GPU share prefixes, with graphs and asynchronous scheduling.

As in test_gpu.py, the log-probabilities must equal those from the holder's own cache, bit for bit.
"""

import json
from contextlib import ExitStack
from functools import partial

import pytest

from kvxfer.bench.ttft.experiment import write_model
from tests.engine_rig.network import only_loopback
from tests.integrations.vllm import test_gpu
from tests.integrations.vllm.test_gpu import BLOCK, MODELS, from_own_cache, made_up, request
from tests.integrations.vllm.test_gpu_shapes import LLAMA, TRITON
from tests.vllm_rig.requests import (
    Counts,
    answer,
    ask,
    ask_all,
    in_turn,
    send,
    tokens,
    turn,
    uncached,
)
from tests.vllm_rig.servers import GpuEngine, beside, tiny, wait_until
from tests.vllm_rig.sharing import replicas

pytestmark = test_gpu.pytestmark
FETCHING = ("--scheduler-cls", "tests.vllm_rig.schedulers.AsyncFetching")
SHARING = {"share_prefixes": True, "prefix_timeout": 30}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {name: write_model(folder / name, config) for name, config in MODELS.items()}

    models["llama"] = write_model(folder / "llama", LLAMA)
    draft = write_model(folder / "draft", LLAMA | {"num_hidden_layers": 1})
    eagle = json.dumps({"method": "eagle", "model": str(draft), "num_speculative_tokens": 2})

    def make(model, *flags, role="kv_both", **options):
        return partial(made_up, models[model], role, *FETCHING, *flags, **options, **SHARING)

    stored = partial(beside, test_gpu.OFFLOADING, "first")
    pairs = {
        "dense": replicas(make("dense", "--enable-sleep-mode"), make("dense")),
        "window": replicas(*[make("window", "--prefix-cache-retention-interval", BLOCK)] * 2),
        "mla over tcp": replicas(*[make("mla", transport="tcp")] * 2),
        "eagle": replicas(*[make("llama", "--speculative-config", eagle)] * 2),
        "store": replicas(*[make("dense", wrap=stored)] * 2),
        "split": [make("dense", role=role)() for role in ("kv_producer", "kv_consumer")],
    }

    def get(name):
        for engine in pairs[name]:
            engine.wait()
        for engine in pairs[name] if name != "split" else ():
            engine.wait_for_peers(1)
        return pairs[name]

    with only_loopback(), ExitStack() as stack:
        for engines in pairs.values():
            for engine in engines:
                stack.enter_context(engine)
        flags = *TRITON, "--enforce-eager", "--dtype", "float32", "--max-model-len", 2048
        flags += "--enable-prefix-caching", *FETCHING
        mamba = partial(GpuEngine, tiny("nemotron_h", on_gpu=True), "kv_both", *flags, **SHARING)
        pairs["mamba"] = list(map(stack.enter_context, replicas(mamba, mamba)))
        yield get


def assert_exact(holder, fetcher, prompt, hit=0):
    """The prompt's whole blocks are fetched, and one token more is computed."""
    body, counts = request(prompt[: (len(prompt) - 2) // BLOCK * BLOCK + 1]), Counts(fetcher)
    logprobs = ask(fetcher, body)
    assert (counts.hit, counts.loaded, counts.computed) == (hit, len(body["prompt"]) - 1 - hit, 1)
    assert logprobs == from_own_cache(holder, body)
    holder.wait_until_empty()
    return body["prompt"][:-1]


@pytest.mark.parametrize("name", ["dense", "window", "mla over tcp", "store"])
def test_replicas_fetch_each_others_prompts_and_answers(pair, name):
    (holder, fetcher), prompt = pair(name), tokens(20 * BLOCK + 7)
    _, answered = turn(holder, request(prompt) | {"max_tokens": 3 * BLOCK})
    shared = assert_exact(holder, fetcher, answered)
    _, answered = turn(fetcher, request(shared + tokens(9 * BLOCK)) | {"max_tokens": 2 * BLOCK + 9})
    assert_exact(fetcher, holder, answered, hit=len(shared))
    assert fetcher.said("tcp with" if "tcp" in name else "cuda-ipc with")


@pytest.mark.parametrize(("name", "error"), [("eagle", 0.05), ("mamba", 0.005)])
def test_a_draft_models_cache_and_states_are_fetched_too(pair, name, error):
    (holder, fetcher), prompt = pair(name), tokens(1100)
    _, answered = turn(holder, request(prompt) | {"max_tokens": 200})
    body, counts, own = request(answered + tokens(30)), Counts(fetcher), Counts(holder)
    logprobs = ask(fetcher, body)
    ask(holder, body)
    assert counts.loaded == own.hit > 500
    assert logprobs[:2] == pytest.approx(ask(holder, uncached(body))[:2], abs=error)


def test_a_prefill_fetches_the_answer_from_its_decode_and_sends_it_on(pair):
    prefill, decode = pair("split")
    prompt, more = tokens(9 * BLOCK + 1), {"max_tokens": 3 * BLOCK + 5, "return_token_ids": True}
    response = in_turn(prefill, decode, request(prompt) | more).getresponse()
    answered = prompt + json.load(response)["choices"][0]["token_ids"]
    prefill.wait_for_peers(1)
    body, counts = request(answered[: 12 * BLOCK + 1]), Counts(prefill)
    decode_alone = from_own_cache(decode, body)
    ask(prefill, body | {"max_tokens": 1})
    assert (counts.hit, counts.loaded, counts.computed) == (9 * BLOCK, 3 * BLOCK, 1)
    decode.wait_until_empty()
    decode.post("/reset_prefix_cache")
    assert answer(in_turn(prefill, decode, body)) == decode_alone


def test_a_holder_that_is_computing_serves_only_what_it_has_written(pair):
    holder, fetcher = pair("dense")
    for _ in range(10):
        body, counts = request(tokens(60 * BLOCK + 1)), Counts(fetcher)
        computing = send(holder, body)
        ask_all(fetcher, [body | {"max_tokens": 1}] * 2)
        answer(computing)
        assert counts.computed >= 2
        # The fetcher may have computed a part, in other batches, so only the rounding may differ.
        first = from_own_cache(fetcher, body)[0]
        assert first == pytest.approx(from_own_cache(holder, body)[0], abs=0.02)


def test_the_control_fails_as_one_layer_of_the_holder_is_cleared(pair):
    holder, fetcher = pair("mla over tcp")
    ask(holder, body := request(tokens(9 * BLOCK + 1)))
    expected, counts = from_own_cache(holder, body), Counts(fetcher)
    holder.rpc("spoil")
    assert ask(fetcher, body) != pytest.approx(expected, abs=0.01) and counts.computed == 1


def test_a_server_shares_again_after_a_sleep(pair):
    sleeper, other = pair("dense")
    ask(sleeper, body := request(tokens(9 * BLOCK + 1)))
    sleeper.post("/sleep?level=1")
    counts = Counts(other)
    ask(other, body)
    assert counts.loaded == 0
    sleeper.post("/wake_up")
    assert_exact(other, sleeper, [*body["prompt"], 10])
    ask(sleeper, request(prompt := tokens(5 * BLOCK + 2)))
    assert_exact(sleeper, other, prompt)
    wait_until(lambda: not other.metric("kvxfer_prefix_pinned_tokens"), "none is pinned")
