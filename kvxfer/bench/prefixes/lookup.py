"""What one engine pays for its peers: the time of a look-up, and CPU, traffic and memory."""

import random
import resource
import socket
import statistics
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from kvxfer import PrefixNames, PrefixSharing, SetupError
from kvxfer.bench.prefixes.crowd import BLOCK, crowds

PROMPT_TOKENS = 32768
_RUNS, _PATIENCE_SECONDS = 51, 60
_TCP_INFO_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received


class Row(NamedTuple):
    """Times are medians, for a prompt of 32,768 tokens. CPU and traffic are those of one engine."""

    peers: int
    nobody_holds_ms: float
    nobody_holds_more_ms: float
    all_hold_ms: float
    memory_mb: float
    idle_cpu_percent: float
    cpu_percent: float
    kb_per_s: float
    prompts_per_s: float


def measure(peers: int, tokens: int, rate: float, seconds: float) -> Row:
    """Each peer holds `tokens`, and for `seconds` takes `rate` new prompts a second."""
    dice = random.Random(0)
    popular, other = (dice.choices(range(100_000), k=PROMPT_TOKENS) for _ in range(2))
    with PrefixSharing("127.0.0.1:1", BLOCK, registry=CollectorRegistry()) as engine:

        def look_up(prompt: list[int], have: int) -> int:
            fetch = engine.find(PrefixNames(prompt), have, len(prompt))
            return fetch.num_tokens if fetch else 0

        resident = _resident_bytes()
        with crowds(peers, tokens, engine.address) as children:
            wait_for(lambda: engine.num_peers == peers, "the simulated peers did not link")
            for child in children:
                child.call("hold", popular)
            wait_for(lambda: look_up(popular, 0) == PROMPT_TOKENS, "no prefix was offered")
            idle = _cpu_percent(lambda: time.sleep(seconds))
            taken: list[int] = []

            def serve() -> None:
                for child in children:
                    child.post("serve", rate, seconds)
                taken.extend(child.result() for child in children)

            received = _received_bytes()
            busy = _cpu_percent(serve)
            return Row(
                peers,
                _median_ms(lambda: look_up(other, 0)),
                _median_ms(lambda: look_up(other, PROMPT_TOKENS - BLOCK)),
                _median_ms(lambda: look_up(popular, 0)),
                (_resident_bytes() - resident) / 1e6,
                idle,
                busy,
                (_received_bytes() - received) / seconds / 1e3,
                sum(taken) / seconds,
            )


def wait_for(condition: Callable[[], object], failure: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SetupError(failure)
        time.sleep(0.02)


def _median_ms(work: Callable[[], object]) -> float:
    spent = []
    for _ in range(_RUNS):
        began = time.perf_counter()
        work()
        spent.append(time.perf_counter() - began)
    return 1e3 * statistics.median(spent)


def _cpu_percent(work: Callable[[], object]) -> float:
    began, used = time.monotonic(), time.process_time()
    work()
    return 100 * (time.process_time() - used) / (time.monotonic() - began)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _received_bytes() -> int:
    """Over all of this process's TCP connections."""
    total = 0
    for entry in list(Path("/proc/self/fd").iterdir()):
        # Declared non-blocking, or the copy would change the flags that it shares.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with suppress(OSError, struct.error):
            if str(entry.readlink()).startswith("socket:"):
                with socket.fromfd(int(entry.name), socket.AF_INET, kind) as copy:
                    info = copy.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO_RECEIVED.size)
                    total += _TCP_INFO_RECEIVED.unpack(info)[0]
    return total
