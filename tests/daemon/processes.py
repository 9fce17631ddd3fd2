"""Runs the command line as its users do."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import endpoints

ROOT = Path(__file__).parents[2]
KVXFER = [sys.executable, "-m", "kvxfer"]
SECRET = "a secret for these tests alone"
GEOMETRY = "--num_layers 3 --kv_num_head 4 --head_dim 16 --block_size 8"
WORKLOAD = "--blocks_per_transfer 5 --num_queries 2 --warmup_iters 1 --benchmark_iters 3"
# Layers, heads, and for K and V a row of bfloat16 and a scale.
TOKEN_BYTES = 3 * 4 * 2 * (16 * 2 + 4)
ITERATION_BYTES = 2 * 5 * 8 * TOKEN_BYTES


def environment(**more):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("KVXFER_")}
    return kept | {"OMP_NUM_THREADS": "1", "KVXFER_DEVICE": "cpu"} | more


def run(line, *words, env=None, command=KVXFER, timeout=150):
    """`line` is split at spaces; `words` are passed as they are."""
    return subprocess.run(
        [*command, *line.split(), *map(str, words)],
        env=environment(**env or {}),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def report(line, *words, **options):
    done = run(line, *words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def patched(code):
    """The command line, after `code` has run in its process."""
    return [sys.executable, "-c", f"{code}\nfrom kvxfer.cli import main\nmain()"]


def error_of(done):
    """The one line of a refusal."""
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr and not done.stdout, done.stderr
    (line,) = [line for line in done.stderr.splitlines() if " error: " in line]
    return line


def until(condition, seconds=60):
    return endpoints.until(condition, seconds, every=0.02)  # less often, as many conditions scrape


def free_port(count=1):
    """The first of `count` free ports in a row, below those that the kernel hands out."""
    for first in range(20_000 + os.getpid() % 500 * 20, 32_000, count):
        sockets = [socket.socket() for _ in range(count)]
        try:
            for n, each in enumerate(sockets):
                each.bind(("127.0.0.1", first + n))
        except OSError:
            continue
        finally:
            for each in sockets:
                each.close()
        if _offered.isdisjoint(ports := range(first, first + count)):
            _offered.update(ports)
            return first
    raise AssertionError("no free ports")


_offered = set()


def get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


class Daemon:
    def __init__(self, line, *words, env=None, command=KVXFER):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*command, *line.split(), *map(str, words)],
                env=environment(**env or {}),
                cwd=ROOT,
                stdout=out,
                stderr=err,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def address(self):
        return self.logged(r"listening on (\S+),")[1]

    @property
    def web(self):
        return self.logged(r"metrics on http://(\S+)/metrics")[1]

    def logged(self, pattern):
        def search():
            alive = self.process.poll() is None
            match = re.search(pattern, self.stderr)
            assert match or alive, self.stderr
            return match

        return until(search)

    def get(self, route):
        return get(f"http://{self.web}{route}")

    def metric(self, name, **labels):
        code, text = self.get("/metrics")
        families = text_string_to_metric_families(text if code == 200 else "")
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait(self):
        return self.process.wait(90)

    def report(self):
        assert self.wait() == 0, self.stderr
        return json.loads(self.stdout)

    def close(self):
        # torchrun needs SIGTERM to take its ranks with it.
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._folder.cleanup()
