"""Starts and stops engines and routers. Use it inside `network.only_loopback`."""

import functools
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from kvxfer.bench.ttft.servers import Server
from tests.engine_rig import servers
from tests.engine_rig.servers import ROOT, Forked, Launcher, log_file, ports, scratch, wait_until
from tests.engine_rig.servers import serving as serving

RIG = Path(__file__).parent
VENV = ROOT / ".venv-vllm"
SMOL = VENV / "model"
ENVIRONMENT = servers.ENVIRONMENT | {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc, /pause and /reset_prefix_cache
}
CPU_ENVIRONMENT = ENVIRONMENT | {
    "TORCHDYNAMO_DISABLE": "1",  # even an eager engine compiles its logprobs, for 45 s
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # being set at all lets ranks share one NUMA node
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
CPU_FLAGS = (
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", 1024, "--block-size", 32),
    *("--kv-cache-memory-bytes", 2**28, "--max-num-batched-tokens", 128, "--max-num-seqs", 16),
    *("--compilation-config", '{"custom_ops":["none"]}'),
)
BY_TOKEN = ("--attention-backend", "TRITON_ATTN")


@functools.cache
def install():
    subprocess.run([RIG / "install"], env=os.environ | {"PYTHON": sys.executable}, check=True)


@functools.cache
def _launcher(on_gpu):
    """On a GPU it runs whatever vLLM is installed beside the tests."""
    if not on_gpu:
        install()
    environment = ENVIRONMENT | {"ON_GPU": "1"} if on_gpu else CPU_ENVIRONMENT | {"ON_GPU": ""}
    python = sys.executable if on_gpu else VENV / "bin/python"
    return Launcher(python, "tests.vllm_rig.launcher", environment)


def launch(command, log, environment=None, on_gpu=False):
    return _launcher(on_gpu).launch(command, log, environment)


@functools.cache
def tiny(kind, seed=0, on_gpu=False):
    """The folder of one of `models`."""
    return _launcher(on_gpu).write_model("tests.vllm_rig.models", kind, seed)


def connector(role, policy="fail", **settings):
    return {
        "kv_connector": "KvxferConnector",
        "kv_connector_module_path": "kvxfer.integrations.vllm",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": settings,
    }


def beside(store, place, ours):
    """A MultiConnector of a store and our connector, which is "first" or "last"."""
    children = [ours, store | {"kv_role": "kv_both"}][:: 1 if place == "first" else -1]
    return {
        "kv_connector": "MultiConnector",
        "kv_role": ours["kv_role"],
        "kv_connector_extra_config": {"connectors": children},
    }


class Engine(Forked):
    """`vllm serve`, which a test can stall. `wrap` may nest our connector in another one."""

    on_gpu = False
    defaults = (*CPU_FLAGS, "--scheduler-cls", "tests.vllm_rig.schedulers.Stalling")

    def __init__(self, model, role, *flags, policy="fail", wrap=dict, path="", **settings):
        port, self.bootstrap_port = next(ports), next(ports)
        if role != "kv_consumer":
            settings["bootstrap_port"] = self.bootstrap_port
        command = [
            *("vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port),
            *("--kv-transfer-config", json.dumps(wrap(connector(role, policy, **settings)))),
            *("--disable-uvicorn-access-log", *self.defaults, *flags),
        ]
        log = log_file(f"{port}-{role}")
        self._stall_file = log.with_suffix(".stall")
        environment = {
            "STALL_FILE": str(self._stall_file),
            "VLLM_CACHE_ROOT": f"{scratch}/cache-{port}",
        }
        super().__init__(
            command, port, log, environment | ({"PYTHONPATH": str(path)} if path else {})
        )

    @property
    def launcher(self):
        return _launcher(self.on_gpu)

    @contextmanager
    def stalled(self):
        """Inside, it computes only the first chunk or token of each request."""
        self._stall_file.touch()
        try:
            yield
        finally:
            self._stall_file.unlink()

    def rpc(self, method, **kwargs):
        text = self.post("/collective_rpc", {"method": method, "kwargs": kwargs})
        return text and json.loads(text)["results"][0]

    def drop_held_caches(self):
        self.post("/pause")  # to which they give way
        self.post("/resume")

    def workers(self):
        """The ids of its workers' processes."""
        return {int(pid) for pid in re.findall(r"\(Worker\S* pid=(\d+)\)", self.log.read_text())}

    def lookups(self, outcome):
        return self.metric("kvxfer_prefix_lookups_total", outcome=outcome)

    def wait_for_peers(self, count):
        wait_until(lambda: self.metric("kvxfer_prefix_peers") == count, f"{self.log} is linked")

    @property
    def holds_blocks(self):
        return bool(self.metric("vllm:kv_cache_usage_perc"))

    def wait_until_empty(self, timeout=30):
        """By default, far sooner than any lease would end."""

        def empty():
            return not self.holds_blocks and not self.metric("vllm:num_requests_waiting")

        wait_until(empty, f"{self.log} holds no block", timeout)


class GpuEngine(Engine):
    """With vLLM's defaults, but for what lets many engines share one GPU and agree exactly."""

    on_gpu = True
    defaults = (
        *("--max-model-len", 4096, "--max-num-batched-tokens", 1024, "--max-num-seqs", 8),
        *("--gpu-memory-utilization", 0.04, "--worker-cls", "tests.vllm_rig.gpu_worker.Worker"),
        *("--scheduler-cls", "tests.vllm_rig.schedulers.AsyncStalling"),
        # Otherwise each engine picks its kernels by timing them, and they round differently.
        *("--compilation-config", '{"inductor_compile_config": {"deterministic": true}}'),
    )


class Router(Server):
    """The real `vllm-router`. Its dialect is the default one, unless `mooncake`."""

    def __init__(self, prefills, decode, *flags, mooncake=False):
        port = next(ports)
        command = [VENV / "bin/vllm-router", "--vllm-pd-disaggregation"]
        for prefill in prefills:
            command += ["--prefill", f"http://127.0.0.1:{prefill.port}"]
            command += [prefill.bootstrap_port, "--kv-connector", "mooncake"] if mooncake else []
        command += [
            *("--decode", f"http://127.0.0.1:{decode.port}", "--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", next(ports)),
            *("--worker-startup-check-interval", 1, "--health-check-timeout-secs", 60, *flags),
        ]
        super().__init__(command, port, decode.log.with_name(f"{port}-router.log"), ENVIRONMENT)
