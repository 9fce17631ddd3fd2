"""Decode continues from the cache that it received with exactly transformers' own tokens."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.daemon.processes import error_of, patched, report, run

pytestmark = pytest.mark.second_series
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = "The capital of France is"
STORY = " ".join(f"On day {n} the ferry carried {n * 7 % 31} sheep." for n in range(4))
# A miss, a hit that ends inside a block, and a hit of the whole prompt.
PREFIXED = [STORY, f"{STORY[:101]}!! And then", f"{STORY[:101]}!! And then"]
SHAPES = "--prefill-block-size 16 --prefill-layout NHD --decode-block-size 64 --decode-layout HND"
DAMAGE = """
from kvxfer.workload.llama import Llama
digest = Llama.digest
def damaged(self, cache, table, start, stop):
    import multiprocessing
    if multiprocessing.current_process().name == "decode":
        for values in cache.v:
            values[table[0]] *= -1
    return digest(self, cache, table, start, stop)
Llama.digest = damaged
"""


@pytest.fixture(scope="module")
def models():
    from tests.daemon import models  # not at collection, as torch is slow to import

    return models


@pytest.fixture(scope="module")
def tiny(models, tmp_path_factory):
    return models.save_tiny_model(tmp_path_factory.mktemp("llama"))


def arguments(model, prompts):
    prompts = [word for prompt in prompts for word in ("--prompt", prompt)]
    return ["--model", model, "--cache_dtype", "float32", "--max-new-tokens", 24, *prompts]


def tokens(result):
    assert result["verified"]
    return [prompt["token_ids"] for prompt in result["prompts"]]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_paged_model_matches_transformers_in_chunks_and_stops_at_the_end_of_text(
    models, tmp_path, kind, layout
):
    from kvxfer import CacheSpec, KVCache
    from kvxfer.workload.llama import Llama

    name = models.save_tiny_model(tmp_path, kind)
    (endless,) = models.greedy(name, [STORY], 12)
    Path(name, "generation_config.json").write_text(json.dumps({"eos_token_id": endless[8]}))
    model = Llama(name, CacheSpec(3, 2, 64, 16, "float32", layout), "cpu")
    cache, table = KVCache.allocate(model.spec, 20), np.random.default_rng(0).permutation(20)
    prompt = model.encode(STORY, 12)
    model.forward(cache, table, prompt[:37], 0)
    first = model.forward(cache, table, prompt[37:], 37)
    generated = list(model.generate(cache, table, len(prompt), first, 12))
    assert generated == endless[: endless.index(endless[8]) + 1]


@pytest.mark.parametrize(
    ("transport", "device"),
    [
        ("shm", "cpu"),
        ("tcp", "cpu"),
        pytest.param("cuda-ipc", "cuda", marks=pytest.mark.gpu),
        pytest.param("tcp", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_tokens_survive_other_blocks_chunks_and_prefix_hits(
    models, tiny, transport, device, tmp_path
):
    prompts = [FRANCE, *PREFIXED, STORY[1:] * 10]
    line = f"loopback --transport {transport} --device {device} {SHAPES} --max_block_num 500"
    line += " --pattern scattered --prefix-cache --chunk-tokens 70 --trace"
    result = report(line, tmp_path / "trace.json", *arguments(tiny, prompts))
    assert tokens(result) == models.greedy(tiny, prompts, 24, device)
    assert (result["transport"], result["device"]) == (transport, device)
    cached = [prompt["cached_tokens"] for prompt in result["prompts"]]
    assert cached == [0, 0, 101, len(PREFIXED[2]), 0]
    assert result["bytes"] == (sum(map(len, prompts)) - sum(cached)) * 3 * 2 * 2 * 64 * 4

    # The first layer leaves while others are still being computed.
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [e for e in events if e["ph"] == "X" and e["args"]["transfer"].endswith("-4")]
    starts = {kind: [] for kind in ("compute", "wait", "transfer")}
    for span in spans:
        starts[span["cat"]].append(span["ts"])
    assert all(starts.values()) and min(starts["transfer"]) < max(starts["compute"])


def test_a_damaged_cache_changes_the_text_and_fails_the_run(models, tiny):
    done = run("loopback --json", *arguments(tiny, [FRANCE]), command=patched(DAMAGE))
    result = json.loads(done.stdout)
    assert (done.returncode, result["verified"]) == (1, False)
    assert [result["token_ids"]] != models.greedy(tiny, [FRANCE], 24)


def test_one_decode_serves_its_own_model_and_refuses_other_weights(models, tiny, start, tmp_path):
    decode = start("decode --listen 127.0.0.1:0 --max_block_num 8 --model", tiny)
    line = f"prefill --to {decode.address} --json"
    ours = start(line, *arguments(tiny, [STORY, STORY]))
    other = models.save_tiny_model(tmp_path, seed=1)
    assert "mismatch" in error_of(run(line, *arguments(other, [STORY])))
    result = ours.report()
    assert tokens(result) == models.greedy(tiny, [STORY], 24) * 2
    assert result["cached_tokens"] == 0


def test_an_unknown_model_is_named_without_waiting_for_decode(tmp_path):
    name = str(tmp_path / "no-such-model")
    assert name in error_of(run("prefill --to 127.0.0.1:0 --prompt hello --model", name))


@pytest.mark.rdma
@pytest.mark.lengthy
@pytest.mark.timeout(900)
def test_tokens_survive_rdma(tmp_path):
    # One process makes the model, asks transformers, and forks the daemons: one import of torch.
    # Soft-RoCE's guest emulates floating point, so the model is as small as can be.
    prompts = [FRANCE, (STORY * 11)[:1500]]
    first = f"""
import gc, json
gc.disable()  # collections are a quarter of the imports, which take minutes in the guest
from tests.daemon import models
name = models.save_tiny_model({str(tmp_path)!r}, layers=2, heads=1, head_dim=16)
print(json.dumps(models.greedy(name, {prompts!r}, 24)), flush=True)
"""
    line = f"loopback --transport rdma --json {SHAPES}"
    done = run(line, *arguments(tmp_path, prompts), command=patched(first), timeout=850)
    assert done.returncode == 0, done.stderr
    expected, result = map(json.loads, done.stdout.splitlines())
    assert (result["transport"], tokens(result)) == ("rdma", expected)
    assert result["prompt_tokens"] == 1500 and len(set(expected[1])) > 1


@pytest.fixture(scope="module")
def smol(models):
    """Prompts, the last of 1,500 tokens or more, and transformers' tokens for each."""
    long = " ".join(f"On day {n} the ferry carried {n * 7 % 31} sheep." for n in range(118))
    prompts = [FRANCE, *PREFIXED, f"A log. {long} On day"]
    return prompts, models.greedy(SMOL, prompts, 24)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("flags", ["--transport shm", f"--transport tcp --prefix-cache {SHAPES}"])
def test_a_real_model_gives_the_tokens_of_transformers(smol, flags):
    prompts, expected = smol
    result = report(f"loopback {flags}", *arguments(SMOL, prompts), timeout=500)
    assert tokens(result) == expected
    assert "Paris" in result["prompts"][0]["text"]
    assert result["prompt_tokens"] >= 1500
    assert (result["prompts"][2]["cached_tokens"] > 0) == ("--prefix-cache" in flags)


@pytest.mark.slow
def test_a_real_model_needs_the_cache_that_it_received(smol):
    done = run("loopback --json", *arguments(SMOL, [FRANCE]), command=patched(DAMAGE))
    assert json.loads(done.stdout)["token_ids"] != smol[1][0]
