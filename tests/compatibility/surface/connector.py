"""The vLLM connector's hooks, keys and bootstrap route, in a real engine. Runs in .venv-vllm."""

import inspect
import json
import os

from vllm import LLM
from vllm.config import KVTransferConfig

import kvxfer
from kvxfer.integrations.vllm import KvxferConnector
from tests.compatibility.surface.facts import keys, variables_read
from tests.compatibility.surface.programs import free_port, get

# The keys cannot be listed from outside, so each is tried by its documented name.
CONNECTOR_KEYS = {
    "host": "127.0.0.1",
    "bootstrap_port": 8998,
    "worker_port": 0,
    "export_fd": True,
    "prefill_hosts": ["127.0.0.1"],
    "copy_at_end": False,
    "secret_file": None,
    "insecure": False,
    "transport": "tcp",
    "timeout": 120,
    "checksum": False,
    "network": {},
}


def producer(extra):
    return KVTransferConfig(
        kv_connector="KvxferConnector",
        kv_connector_module_path="kvxfer.integrations.vllm",
        kv_role="kv_producer",
        kv_connector_extra_config=extra,
    )


def accepts(extra):
    try:
        KvxferConnector.kv_cache_access(producer(extra))
    except ValueError:
        return False
    return True


def lines(folder):
    yield "vllm connector kvxfer.integrations.vllm KvxferConnector"
    # vLLM's base class has a default for most hooks, so only our own count.
    for kind in KvxferConnector.__mro__:
        if kind.__module__.startswith("kvxfer."):
            yield from (f"vllm hook {name}" for name in vars(kind) if not name.startswith("_"))

    assert not accepts({"no_such_key": 1}), "an unknown key must stop the server"
    yield from (f"vllm key {key}" for key, value in CONNECTOR_KEYS.items() if accepts({key: value}))
    for field in inspect.signature(kvxfer.Network).parameters:
        if accepts({"network": {field: getattr(kvxfer.Network(), field)}}):
            yield f"vllm key network.{field}"

    port = free_port()
    with variables_read(["KVXFER_SECRET"]) as seen:
        engine = LLM(
            os.environ["MODEL"],
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=64,
            max_num_batched_tokens=64,
            max_num_seqs=1,
            block_size=32,
            kv_cache_memory_bytes=2**25,
            compilation_config={"custom_ops": ["none"]},
            distributed_executor_backend="uni",  # in this process, where we see what it reads
            kv_transfer_config=producer({"bootstrap_port": port}),
        )
    yield from (f"env vllm {name}" for name in sorted(seen))
    status, body = get(port, "/query")
    engine.llm_engine.engine_core.shutdown()
    yield f"http vllm GET /query {status}"
    yield from keys("/query", json.loads(body))
