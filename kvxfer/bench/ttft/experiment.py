"""Starts the servers on one GPU, and times each way to a first token in turn."""

import importlib.util
import json
import random
import socket
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kvxfer.bench.ttft.router import Router, Timing
from kvxfer.bench.ttft.servers import Server
from kvxfer.errors import SetupError

# Llama-3-8B's shape. vLLM runs Llama itself through transformers, but Mistral natively.
LLAMA_3_8B = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 33024,
    "rope_theta": 500000.0,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
TOKEN_IDS = range(10, 500)  # every vocabulary has these
_MADE_UP = ("--load-format", "dummy", "--worker-cls", "kvxfer.bench.ttft.made_up.Worker")
_UCX = {
    # Without NVLink, UCX would not read through CUDA IPC.
    "cuda-ipc": {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"},
    # These segments are twice as fast as the default ones.
    "tcp": {
        "UCX_TLS": "tcp,cuda_copy,self",
        "UCX_TCP_TX_SEG_SIZE": "256k",
        "UCX_TCP_RX_SEG_SIZE": "256k",
    },
}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
_GPU_SHARE = 0.88
_PAUSE_SECONDS = 0.03  # lets the last request's clean-up end


class Row(NamedTuple):
    """Milliseconds, as medians but for the range."""

    way: str
    tokens: int
    first_token: float
    least: float
    most: float
    prefill: float


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    """A configuration and a tokenizer, for which `made_up.Worker` makes the weights."""
    folder.mkdir(parents=True)
    words = {f"t{n}": n for n in range(config["vocab_size"])}
    tokenizer = {
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def require(*packages: str) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise SetupError(f"this benchmark needs {package}, in the environment that it runs in")


def choose_model(model: str | None, flags: Sequence[str], folder: Path) -> tuple[str, list[str]]:
    """Return the model and the flags to serve it with. For None, one is made up in `folder`."""
    if model is None:
        return str(write_model(folder / "model", LLAMA_3_8B)), [*_MADE_UP, *flags]
    return model, list(flags)


def vllm_server(
    model: str, flags: Sequence[str], gpu_share: float, log: Path, environment: Mapping[str, str]
) -> Server:
    port = _free_port()
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model),
        *("--host", "127.0.0.1", "--port", port, "--disable-uvicorn-access-log"),
        *("--gpu-memory-utilization", round(gpu_share, 3), "--max-num-seqs", 64, *flags),
    ]
    return Server(command, port, log, {**_LOOPBACK, **environment})


@contextmanager
def start(
    transport: str, model: str | None, flags: Sequence[str], nixl: bool, folder: Path
) -> Iterator[dict[str, Router]]:
    """Yield the ways to a first token, by name. The servers' logs go to `folder`."""
    require(*("vllm", "nixl") if nixl else ("vllm",))
    model, flags = choose_model(model, flags, folder)
    ours = {
        "kv_connector": "KvxferConnector",
        "kv_connector_module_path": "kvxfer.integrations.vllm",
        "kv_connector_extra_config": {"transport": transport},
    }
    connectors: dict[str, dict[str, Any]] = {"kvxfer": ours}
    for mode in ("pull", "push") if nixl else ():
        settings = {"kv_connector_extra_config": {"transfer_mode": mode}}
        connectors[f"NIXL {mode}"] = {"kv_connector": "NixlConnector", **settings}

    def server(name: str, config: dict[str, Any] | None = None) -> Server:
        share = _GPU_SHARE / (1 + 2 * len(connectors))
        connector = ("--kv-transfer-config", json.dumps(config)) if config else ()
        environment = _UCX[transport] | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(_free_port())}
        log = folder / f"{name.replace(' ', '-')}.log"
        return stack.enter_context(
            vllm_server(model, [*flags, *connector], share, log, environment)
        )

    with ExitStack() as stack:
        ways = {"one engine": Router(server("single"))}
        for name, config in connectors.items():
            prefill = server(f"{name} prefill", _in_role(config, "kv_producer"))
            decode = server(f"{name} decode", _in_role(config, "kv_consumer"))
            ways[name] = Router(prefill, decode, together=name != "NIXL pull")
            if name == "kvxfer":
                ways["kvxfer, called in turn"] = Router(prefill, decode)
        for way in ways.values():
            way.prefill.wait()
            if way.decode:
                way.decode.wait()
        yield ways


def measure(ways: dict[str, Router], tokens: int, runs: int) -> list[Row]:
    """Each run has a new prompt, and a new order of the ways. The first is not counted."""
    dice = random.Random(tokens)
    timings: dict[str, list[Timing]] = {name: [] for name in ways}
    for _ in range(1 + runs):
        for name in dice.sample(list(ways), len(ways)):
            way, prompt = ways[name], dice.choices(TOKEN_IDS, k=tokens)
            before = _computed_by(way.decode)
            time.sleep(_PAUSE_SECONDS)
            timings[name].append(way.time(prompt))
            if (computed := _computed_by(way.decode) - before) > 1:
                raise SetupError(f"with {name}, decode computed {computed:g} tokens of a prompt")
    rows = []
    for name, (_, *counted) in timings.items():
        firsts = [1000 * timing.first_token for timing in counted]
        prefill = 1000 * statistics.median(timing.prefill for timing in counted)
        rows.append(Row(name, tokens, statistics.median(firsts), min(firsts), max(firsts), prefill))
    return rows


def _in_role(config: dict[str, Any], role: str) -> dict[str, Any]:
    settings = config["kv_connector_extra_config"]
    if config["kv_connector"] == "KvxferConnector":
        # A port for each server, as in the first release a decode listens too.
        settings = settings | {"bootstrap_port": _free_port()}
    return config | {"kv_role": role, "kv_connector_extra_config": settings}


def _computed_by(decode: Server | None) -> float:
    return decode.prompt_tokens("local_compute") if decode else 0


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
