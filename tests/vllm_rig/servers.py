"""Starts and stops engines and routers. Use it inside `network.only_loopback`."""

import atexit
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvxfer.bench.ttft.servers import Server
from tests.harness.endpoints import until
from tests.vllm_rig.network import only_loopback

RIG = Path(__file__).parent
ROOT = RIG.parents[1]
VENV = ROOT / ".venv-vllm"
SMOL = VENV / "model"
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NO_PROXY": "*",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or each of many processes compiles vLLM again
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc, /pause and /reset_prefix_cache
    "no_proxy": "*",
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
BY_TOKEN = ("--worker-cls", "tests.vllm_rig.workers.ByToken")
_ports = itertools.count(18000)  # the namespace is ours alone
_scratch = tempfile.TemporaryDirectory(prefix="kvxfer-vllm-")
atexit.register(_scratch.cleanup)


@functools.cache
def install():
    subprocess.run([RIG / "install"], env=os.environ | {"PYTHON": sys.executable}, check=True)


def wait_until(condition, what, timeout=60):
    return until(condition, timeout, every=0.05, what=what)


@functools.cache
def _launcher(on_gpu):
    """On a GPU it runs whatever vLLM is installed beside the tests."""
    if not on_gpu:
        install()
    environment = ENVIRONMENT | {"ON_GPU": "1"} if on_gpu else CPU_ENVIRONMENT | {"ON_GPU": ""}
    with only_loopback():
        process = subprocess.Popen(
            [sys.executable if on_gpu else VENV / "bin/python", "-m", "tests.vllm_rig.launcher"],
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that it outlives a signal to the tests, and cleans up
        )
    atexit.register(process.communicate)
    return process


def launch(command, log, environment=None, on_gpu=False):
    """Run a module of vLLM's environment in the caller's network, and return its process id."""
    job = {
        "command": list(map(str, command)),
        "log": str(log),
        "environment": environment or {},
        "network": f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net",
    }
    launcher = _launcher(on_gpu)
    print(json.dumps(job), file=launcher.stdin, flush=True)
    return int(launcher.stdout.readline())


def exists(pid):
    return Path(f"/proc/{pid}").exists()


@functools.cache
def tiny(kind, seed=0, on_gpu=False):
    """The folder of one of `models`."""
    (folder := Path(_scratch.name, f"{kind}-{seed}")).mkdir()
    with only_loopback():
        log = folder.with_suffix(".log")
        pid = launch(["tests.vllm_rig.models", kind, seed, folder], log, on_gpu=on_gpu)
        wait_until(lambda: not exists(pid), f"{folder} is written", 300)
    assert (folder / "complete").exists(), log.read_text()
    return folder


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


class Engine(Server):
    """`vllm serve`, which a test can stall. `wrap` may nest our connector in another one."""

    on_gpu = False
    defaults = (*CPU_FLAGS, "--scheduler-cls", "tests.vllm_rig.schedulers.Stalling")

    def __init__(self, model, role, *flags, policy="fail", wrap=dict, path="", **settings):
        port, self.bootstrap_port, self.pid = next(_ports), next(_ports), None
        if role != "kv_consumer":
            settings["bootstrap_port"] = self.bootstrap_port
        command = [
            *("vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port),
            *("--kv-transfer-config", json.dumps(wrap(connector(role, policy, **settings)))),
            *("--disable-uvicorn-access-log", *self.defaults, *flags),
        ]
        log = Path(os.environ.get("ENGINE_LOGS", _scratch.name), f"{port}-{role}.log")
        self._stall_file = log.with_suffix(".stall")
        environment = {
            "STALL_FILE": str(self._stall_file),
            "VLLM_CACHE_ROOT": f"{_scratch.name}/cache-{port}",
        }
        super().__init__(
            command, port, log, environment | ({"PYTHONPATH": str(path)} if path else {})
        )

    def start(self):
        self.log.touch()
        self.pid = launch(self.command, self.log, self.environment, self.on_gpu)
        return self

    @property
    def running(self):
        return exists(self.pid)

    def kill(self):
        if self.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            wait_until(lambda: not self.running, f"{self.log} has ended")
            self.pid = None

    @contextmanager
    def stalled(self):
        """Inside, it computes only the first chunk or token of each request."""
        self._stall_file.touch()
        try:
            yield
        finally:
            self._stall_file.unlink()

    def post(self, path, body=None):
        status, text = self.call("POST", path, body)
        assert status == 200, text
        return text

    def rpc(self, method, **kwargs):
        text = self.post("/collective_rpc", {"method": method, "kwargs": kwargs})
        return text and json.loads(text)["results"][0]

    def drop_held_caches(self):
        self.post("/pause")  # to which they give way
        self.post("/resume")

    def said(self, *words):
        """The lines of its log that have all these words."""
        return [x for x in self.log.read_text().splitlines() if all(word in x for word in words)]

    def transfers(self, **labels):
        return self.metric("kvxfer_transfers_total", **labels)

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
        port = next(_ports)
        command = [VENV / "bin/vllm-router", "--vllm-pd-disaggregation"]
        for prefill in prefills:
            command += ["--prefill", f"http://127.0.0.1:{prefill.port}"]
            command += [prefill.bootstrap_port, "--kv-connector", "mooncake"] if mooncake else []
        command += [
            *("--decode", f"http://127.0.0.1:{decode.port}", "--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", next(_ports)),
            *("--worker-startup-check-interval", 1, "--health-check-timeout-secs", 60, *flags),
        ]
        super().__init__(command, port, decode.log.with_name(f"{port}-router.log"), ENVIRONMENT)


@contextmanager
def serving(*servers):
    """Start servers together, in a network of their own, and yield them once all are healthy."""
    with only_loopback(), ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        yield [server.wait() for server in servers]
