"""Starts and stops SGLang's servers and routers. Use them inside `serving`."""

import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kvxfer.bench.ttft.servers import Server
from tests.engine_rig import servers
from tests.engine_rig.servers import ROOT, Forked, Launcher, log_file, ports, scratch, wait_until
from tests.engine_rig.servers import serving as serving
from tests.sglang_rig import admin

VENV = ROOT / ".venv-sglang"
PYTHON = VENV / "bin/python"
ENVIRONMENT = servers.ENVIRONMENT | {
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # it takes a second; see /health_generate
    "SGLANG_HOST_IP": "127.0.0.1",
}
CPU_ENVIRONMENT = ENVIRONMENT | {
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # never applied, but lets ranks share a NUMA node
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
CPU_FLAGS = (
    *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
    *("--max-total-tokens", 4096, "--context-length", 1024, "--max-running-requests", 16),
    *("--chunked-prefill-size", 128, "--skip-server-warmup", "--sleep-on-idle"),
    *("--image-processor-backend", "pil"),
    *("--max-mamba-cache-size", 64),  # or it takes most of the machine's memory
    *("--disaggregation-decode-retraction-backup", "cpu_tensor"),  # the default needs CUDA
)
_reports = itertools.count(1)
# With DP attention, a server also binds several ports from 233 above its own.
_http_ports = itertools.cycle(range(2000, 17000, 250))


@functools.cache
def install():
    script = Path(__file__).with_name("install")
    subprocess.run([script], env=os.environ | {"PYTHON": sys.executable}, check=True)


@functools.cache
def _launcher():
    install()
    return Launcher(PYTHON, "tests.sglang_rig.launcher", CPU_ENVIRONMENT)


@functools.cache
def tiny(kind="llama", seed=0):
    """The folder of one of `models`."""
    return _launcher().write_model("tests.sglang_rig.models", kind, seed)


class Engine(Forked):
    """A server whose `mode` is "single", "prefill" or "decode". Of two equal flags the last wins.

    A `plain` one starts in a new interpreter and spawns its children, as in a deployment. Only it
    heeds those variables in `env` that SGLang reads while it is being imported.
    """

    defaults = CPU_FLAGS

    def __init__(self, model, mode, *flags, env=None, backend="kvxfer", overlap=False, plain=False):
        port, self.bootstrap_port = next(_http_ports), next(ports)
        self.mode = mode
        command = ["tests.sglang_rig.plain"] if plain else []
        command += ["sglang.launch_server", "--model-path", model, "--host", "127.0.0.1"]
        command += ["--port", port, "--enable-metrics", "--log-level-http", "warning"]
        command += ["--admin-api-key", admin.ADMIN_KEY]
        if "--dp-size" not in flags:  # whose ranks each need one
            command += ["--nccl-port", next(ports)]  # or two servers may draw the same
        if mode != "single":
            command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", backend]
            command += ["--disaggregation-bootstrap-port", self.bootstrap_port]
        command += [*self.defaults, *([] if overlap else ["--disable-overlap-schedule"]), *flags]
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        environment = {"RIG_FOLDER": self._folder, "TMPDIR": self._folder, **(env or {})}
        environment = {name: str(value) for name, value in environment.items()}
        super().__init__(command, port, log_file(f"{port}-{mode}"), environment)

    @property
    def launcher(self):
        return _launcher()

    def kill(self):
        """Return once every process has let go of its ports."""
        children = []
        if self.pid:
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.pid).children(recursive=True)
        super().kill()
        wait_until(lambda: all(map(_ended, children)), f"the children of {self.log} have ended")

    def restart(self):
        """On the same ports."""
        self.kill()
        return self.start().wait()

    @contextmanager
    def frozen(self):
        """Inside, all its processes are stopped."""
        os.killpg(self.pid, signal.SIGSTOP)
        try:
            group = psutil.Process(self.pid).children(recursive=True)
            still = psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE
            wait_until(lambda: all(x.status() in still for x in group), f"{self.log} has stopped")
            yield
        finally:
            if self.pid:
                os.killpg(self.pid, signal.SIGCONT)

    @contextmanager
    def stalled(self, layer=None):
        """Inside, prefill stops after a prompt's first chunk, while its scheduler runs on.

        With a `layer`, the scheduler itself blocks before that layer's attention.
        """
        (self._folder / "stalled").unlink(missing_ok=True)
        if layer is None:
            with self._ordered("stall"):
                yield
        else:
            (order := self._folder / f"stall-layer-{layer}").touch()
            try:
                yield
            finally:
                order.unlink()

    def wait_until_stalled(self):
        wait_until((self._folder / "stalled").exists, f"{self.log} has stalled")

    def blanking(self, what="pages"):
        """Inside, decode zeroes all its "pages" or "states" as each transfer succeeds."""
        return self._ordered(f"blank_{what}")

    def failing_while_unfenced(self):
        """Inside, decode's first rank has failed its transfers, and the others cannot fence theirs.

        It has `stalled` once one of those has been asked.
        """
        return self._ordered("unfenced")

    def held(self):
        """The nonzero counts of `plugin.held`, summed over the ranks."""
        return self._report(of_bytes=0)

    def received_bytes(self):
        """What `kvxfer_bytes_total` will show, once /metrics has caught up."""
        return self._report(of_bytes=1)["bytes"]

    def _report(self, of_bytes):
        self._order(report=(number := next(_reports)), of_bytes=of_bytes)
        ranks = json.loads(self.call("GET", "/server_info")[1])["internal_states"][0]["world_size"]
        reports = functools.partial(self._folder.glob, f"report-{number}-*")
        wait_until(lambda: len(list(reports())) == ranks, f"each rank of {self.log} has reported")
        return sum((Counter(json.loads(path.read_text())) for path in reports()), Counter())

    def wait_until_empty(self, timeout=30):
        """By default, far sooner than any lease would end."""
        with suppress(AssertionError):
            wait_until(lambda: not self.held(), "it is empty", timeout)
        held = self.held()
        assert not held, f"{self.log} still holds {held}"

    def flush(self):
        """Empty its prefix cache."""
        self.wait_until_empty()
        self.post("/flush_cache?timeout=30")

    post = admin.post

    def _order(self, **orders):
        self.post("/set_internal_state", {"server_args": {"rig": 1, **orders}})

    @contextmanager
    def _ordered(self, name):
        self._order(**{name: 1})
        try:
            yield
        finally:
            if self.running:
                self._order(**{name: 0})


def _ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Router(Server):
    """The real `sglang-router`, before one or a list of each kind of server. It never retries."""

    def __init__(self, prefills, decodes, *flags):
        install()
        port = next(ports)
        prefills, decodes = (x if isinstance(x, list) else [x] for x in (prefills, decodes))
        self._engines = prefills + decodes
        command = [PYTHON, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        for prefill in prefills:
            command += ["--prefill", f"http://127.0.0.1:{prefill.port}", prefill.bootstrap_port]
        for decode in decodes:
            command += ["--decode", f"http://127.0.0.1:{decode.port}"]
        command += [
            *("--host", "127.0.0.1", "--port", port, "--disable-retries"),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", next(ports)),
            # Or a test that makes transfers fail would take a server from the next test.
            *("--disable-circuit-breaker", "--disable-health-check", *flags),
        ]
        super().__init__(command, port, log_file(f"{port}-router"), ENVIRONMENT)

    def start(self):
        for engine in self._engines:  # it would find them only after a growing pause
            engine.wait()
        return super().start()

    def wait(self):
        def knows_all():
            workers = json.loads(self.call("GET", "/workers")[1])["workers"]
            return len({x["url"].split("@")[0] for x in workers}) == len(self._engines)

        super().wait()
        wait_until(knows_all, f"{self.log} has found its servers")
        return self
