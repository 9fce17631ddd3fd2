"""Real engines on one GPU that differ in their caches' dtypes, or in speculating."""

import importlib.util
import json
from contextlib import ExitStack

import pytest

from kvxfer.bench.ttft.experiment import write_model
from tests.engine_rig.network import only_loopback
from tests.integrations.vllm.test_gpu import BLOCK, DENSE, NGRAM, from_own_cache, made_up, request
from tests.vllm_rig.requests import Counts, answer, ask, halves, in_turn, status, together, uncached
from tests.vllm_rig.servers import GpuEngine, tiny

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM beside the tests"),
]
TRITON = "--attention-backend", "TRITON_ATTN"
FP8 = *TRITON, "--kv-cache-dtype", "fp8"
LLAMA = DENSE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Gives an engine by its name. All start at once, which takes minutes."""
    folder = tmp_path_factory.mktemp("models")
    deep = write_model(folder / "deep", LLAMA)
    shallow = write_model(folder / "shallow", LLAMA | {"num_hidden_layers": 1})
    eagle = {"method": "eagle", "model": str(shallow), "num_speculative_tokens": 2}
    engines = {
        "bf16": made_up(deep, "kv_both"),
        "fp8": made_up(deep, "kv_consumer", *FP8, quantize=True),
        "eagle": made_up(deep, "kv_both", "--speculative-config", json.dumps(eagle)),
        "one layer, bf16": made_up(shallow, "kv_producer"),
        "one layer, fp8": made_up(shallow, "kv_consumer", *FP8, quantize=True, transport="tcp"),
        "one layer, not asked": made_up(shallow, "kv_consumer", *FP8, "--enforce-eager"),
    }
    with only_loopback(), ExitStack() as stack:
        for each in engines.values():
            stack.enter_context(each)
        flags = *TRITON, "--enforce-eager", "--dtype", "float32", "--max-model-len", 2048
        for name, more in (
            ("mamba", ()),
            ("mamba, n-gram", ("--speculative-config", json.dumps(NGRAM))),
        ):
            each = GpuEngine(tiny("nemotron_h", on_gpu=True), "kv_both", *flags, *more)
            engines[name] = stack.enter_context(each)
        yield lambda name: engines[name].wait()


def moved(prefill, decode, body, route=in_turn):
    counts = Counts(decode)
    logprobs = answer(route(prefill, decode, body))
    assert (counts.loaded, counts.computed) == (len(body["prompt"]) - 1, 1)
    prefill.wait_until_empty()
    return logprobs


@pytest.mark.parametrize("route", [in_turn, together])
def test_an_fp8_decode_continues_exactly_as_from_a_cache_of_its_own(engine, route):
    """A first layer's K and V do not depend on the cache, so both engines compute the same."""
    prefill, decode = engine("one layer, bf16"), engine("one layer, fp8")
    for blocks in (1, 9, 50):
        logprobs = moved(prefill, decode, body := request(blocks * BLOCK + 1), route)
        ask(decode, own := uncached(body))
        assert logprobs == from_own_cache(decode, own)
        assert logprobs != ask(prefill, body)


def test_a_deeper_fp8_decode_starts_as_close_to_bf16_as_it_does_by_itself(engine):
    prefill, decode = engine("bf16"), engine("fp8")
    bodies = [request(9 * BLOCK + 1) for _ in range(16)]
    loaded = [moved(prefill, decode, body)[0] for body in bodies]
    own = [ask(decode, uncached(body))[0] for body in bodies]
    wide = [ask(prefill, body)[0] for body in bodies]

    def error(values):
        return sum(abs(a - b) for a, b in zip(values, wide, strict=True)) / len(wide)

    print(f"mean errors: loaded {error(loaded)}, own {error(own)}, unrelated {error(wide[::-1])}")
    assert error(loaded) < 1.5 * error(own) < error(wide[::-1])


def test_without_the_setting_it_is_a_mismatch_that_names_it(engine):
    prefill, decode = engine("one layer, bf16"), engine("one layer, not asked")
    for_prefill, for_decode = halves(request(BLOCK), prefill)
    ask(prefill, for_prefill)
    assert status(decode, for_decode) == 500 and decode.said("mismatch", '"quantize": true')


@pytest.mark.parametrize(
    ("plain", "speculating", "error"), [("bf16", "eagle", 0.05), ("mamba", "mamba, n-gram", 0.005)]
)
def test_either_side_may_speculate_alone(engine, plain, speculating, error):
    """EAGLE has a layer with a cache, and any speculation lengthens a convolution's state."""
    plain, speculating = engine(plain), engine(speculating)
    for prefill, decode in ((plain, speculating), (speculating, plain)):
        for length in (BLOCK + 1, 9 * BLOCK + 7, 1500):
            logprobs = moved(prefill, decode, body := request(length))
            assert logprobs[:2] == pytest.approx(ask(plain, uncached(body))[:2], abs=error)
    assert speculating.metric("vllm:spec_decode_num_draft_tokens_total")
