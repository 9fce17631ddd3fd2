"""Starts, asks and stops engines and routers. Use it inside `network.only_loopback`."""

import http.client
import itertools
import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.ends import until

RIG = Path(__file__).parent
VENV = RIG.parents[1] / ".venv-vllm"
MODEL = VENV / "model"
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or each of many processes compiles vLLM again
    "TORCHDYNAMO_DISABLE": "1",  # even an eager engine compiles its logprobs, for 45 s
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # being set at all lets ranks share one NUMA node
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache, which preempts
}
# Ends a server's process group when its stdin closes, as it does even if the test is killed.
TETHER = ["sh", "-c", 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-', "tether"]
_ports = itertools.count(18000)  # the namespace is ours alone


def install():
    subprocess.run([RIG / "install"], env=os.environ | {"PYTHON": sys.executable}, check=True)


def wait_until(condition, what, timeout=60):
    until(condition, timeout, every=0.05, what=what)


class Server:
    def __init__(self, log):
        self.port = next(_ports)
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        self.environment = ENVIRONMENT
        self.process = None

    def start(self):
        kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                [*TETHER, *map(str, [*self.command, "--host", "127.0.0.1", "--port", self.port])],
                env=kept | self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def wait(self):
        def healthy():
            assert self.process.poll() is None, self.log.read_text()[-12000:]
            with suppress(OSError):
                return self.call("GET", "/health")[0] == 200

        wait_until(healthy, f"{self.log} is healthy", timeout=600)
        return self

    def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdin.close()
            self.process.wait()
            self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def open(self, method, path, body=None):
        """Send a request. Closing the connection aborts it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = None if body is None else json.dumps(body)
        connection.request(method, path, data, {"Content-Type": "application/json"})
        return connection

    def call(self, method, path, body=None):
        return read(self.open(method, path, body))

    def ask(self, body):
        """Return the text of a completion, or of a chat."""
        return text_of(self.open("POST", path_of(body), body))


class Engine(Server):
    def __init__(self, log, role, *flags, model=MODEL, policy="recompute", **settings):
        super().__init__(log)
        self.bootstrap_port = next(_ports)
        connector = {
            "kv_connector": "KvxferConnector",
            "kv_connector_module_path": "kvxfer.integrations.vllm",
            "kv_role": role,
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": {"bootstrap_port": self.bootstrap_port, **settings},
        }
        self.command = [
            *(VENV / "bin/vllm", "serve", model, "--served-model-name", "model"),
            *("--dtype", "float32", "--enforce-eager", "--max-model-len", 1024),
            *("--block-size", 32, "--kv-cache-memory-bytes", 2**28, "--enable-prefix-caching"),
            *("--max-num-batched-tokens", 128, "--max-num-seqs", 16),
            *("--compilation-config", '{"custom_ops":["none"]}'),
            *("--kv-transfer-config", json.dumps(connector), *flags),
        ]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.call("GET", "/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def prompt_tokens(self, source):
        return self.metric("vllm:prompt_tokens_by_source_total", source=source)

    def wait_until_empty(self):
        names = ("vllm:kv_cache_usage_perc", "vllm:num_requests_waiting")
        wait_until(lambda: not any(map(self.metric, names)), f"{self.log} holds no block", 30)


class StallingEngine(Engine):
    """A prefill that a test can stop in mid-prompt, so as not to race its last chunk."""

    def __init__(self, log, *flags):
        scheduler = ("--scheduler-cls", "vllm_cpu_shim.scheduler.StallingScheduler")
        super().__init__(log, "kv_producer", *scheduler, *flags)
        self._stall_file = log.with_suffix(".stall")
        self.environment = ENVIRONMENT | {"STALL_FILE": str(self._stall_file)}

    @contextmanager
    def stalled(self):
        """Inside, it computes and sends only the first chunk of each request."""
        self._stall_file.touch()
        try:
            yield
        finally:
            self._stall_file.unlink()


class Router(Server):
    def __init__(self, log, prefills, decode, *flags):
        super().__init__(log)
        self.command = [
            *(VENV / "bin/vllm-router", "--vllm-pd-disaggregation", "--kv-connector", "mooncake"),
            *(word for p in prefills for word in ("--prefill", p.url, p.bootstrap_port)),
            *("--decode", decode.url, "--policy", "round_robin", "--disable-retries"),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", next(_ports)),
            *("--worker-startup-check-interval", 1, "--health-check-timeout-secs", 60, *flags),
        ]


def halves(body, prefill):
    """The two requests that a router makes of one, for tests that choose when each is sent."""
    transfer = {"transfer_id": f"xfer-{uuid.uuid4()}"}
    source = {
        "remote_bootstrap_addr": f"http://127.0.0.1:{prefill.bootstrap_port}",
        "remote_engine_id": "kvxfer-dp0",
    }
    return (
        body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True, **transfer}},
        body | {"kv_transfer_params": {"do_remote_prefill": True, **transfer, **source}},
    )


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def read(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def text_of(connection):
    status, answer = read(connection)
    assert status == 200, answer
    if not answer.startswith("data:"):
        return "|".join(choice["text"] for choice in json.loads(answer)["choices"])
    *events, last = (line.removeprefix("data: ") for line in answer.splitlines() if line)
    assert last == "[DONE]"
    deltas = (choice["delta"] for event in events for choice in json.loads(event)["choices"])
    return "".join(delta.get("content") or "" for delta in deltas)
