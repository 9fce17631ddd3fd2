"""Real engines of different shapes, with a tiny random model that has a sliding window."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.vllm.test_engines import completion, counts, since, uncached
from tests.vllm_rig import servers
from tests.vllm_rig.network import only_loopback
from tests.vllm_rig.servers import Engine, Router

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

MAKE_MODEL = """
import sys, torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
config = transformers.Gemma3TextConfig(
    vocab_size=len(tokenizer), hidden_size=128, intermediate_size=128, num_hidden_layers=4,
    num_attention_heads=4, num_key_value_heads=2, head_dim=64, max_position_embeddings=1024,
    sliding_window=48, layer_types=["sliding_attention", "full_attention"] * 2,
    initializer_range=0.1, tie_word_embeddings=False,
)
transformers.Gemma3ForCausalLM(config).save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    servers.install()
    folder = tmp_path_factory.mktemp("model")
    python = servers.VENV / "bin/python"
    subprocess.run([python, "-c", MAKE_MODEL, servers.MODEL, folder], check=True)
    return folder


def logprobs(server, bodies):
    """Unlike a random model's text, these show even one wrong token in the cache."""

    def ask(body):
        status, answer = server.call("POST", "/v1/completions", body)
        assert status == 200, answer
        return json.loads(answer)["choices"][0]["logprobs"]["token_logprobs"]

    with ThreadPoolExecutor(len(bodies)) as pool:
        return [value for values in pool.map(ask, bodies) for value in values]


def test_windows_arrive_from_data_parallel_ranks_at_tensor_parallel_ranks(model, tmp_path):
    data_parallel = ("--data-parallel-size", 2, "--api-server-count", 1)
    prefill = Engine(tmp_path / "prefill.log", "kv_producer", *data_parallel, model=model)
    decode = Engine(tmp_path / "decode.log", "kv_consumer", "-tp", 2, model=model, policy="fail")
    # At 80 tokens, the window that decode needs starts with the last token of a block.
    prompts = [list(range(1000, 1000 + length)) for length in (2, 48, 79, 80, 81, 129, 300, 301)]
    bodies = [completion(prompt, ignore_eos=True, logprobs=1) for prompt in prompts]
    with only_loopback(), prefill, decode:
        expected = logprobs(decode.wait(), list(map(uncached, bodies)))
        flags = ("--intra-node-data-parallel-size", 2)
        with Router(tmp_path / "router.log", [prefill.wait()], decode, *flags) as router:
            before = counts(decode)
            for _ in ("cold", "with prefix hits"):
                assert logprobs(router.wait(), bodies) == pytest.approx(expected, abs=1e-3)
        assert since(before, decode)["computed"] == 16
        prefill.wait_until_empty()
        for rank in "01":
            assert prefill.metric("kvxfer_bytes_total", engine=rank) > 0
            assert decode.metric("kvxfer_bytes_total", worker=rank) > 0
