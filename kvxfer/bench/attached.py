"""The reference workload through attached clients, beside the same through embedded endpoints.

One prefill and one decode program each hold both kinds of endpoint, and iterations alternate
between the two, so that both meet the same machine. Decode checks every byte, outside the timed
part.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kvxfer
from kvxfer.bench import flags
from kvxfer.bench.transfer.own import Own
from kvxfer.bench.transfer.pair import Row
from kvxfer.bench.transfer.side import Place
from kvxfer.cache.spec import spec_to_dict
from kvxfer.daemon.settings import REFERENCE
from kvxfer.settings import EndpointSettings
from kvxfer.util.process import Child

MODES = ("embedded", "attached")
_QUERIES = 4
_PATIENCE_SECONDS = 120
_READY_ROUNDS = 10
_BUSY_CYCLES = 200_000_000  # outlasts a transfer's calls of `ready`


class Attached(Own):
    def __init__(self, place: Place, socket: Path) -> None:
        super().__init__(place)
        self.endpoint = kvxfer.attach(socket, _PATIENCE_SECONDS)

    def allocate(self, spec: kvxfer.CacheSpec, num_blocks: int) -> Any:
        self.endpoint.allocate(num_blocks)  # all of them, to hand out as an engine does
        return self.endpoint.cache

    def start(self, **options: Any) -> Any:
        return self.endpoint.address

    def expect(self) -> None:
        super().expect()
        self.endpoint.offers()  # whose answer shows that the daemon has the reservations


class Program:
    """Prefill or decode, with a side for each mode."""

    def __init__(self, place: Place, socket: Path, num_blocks: int) -> None:
        self.sides = {"embedded": Own(place), "attached": Attached(place, socket)}
        for side in self.sides.values():
            side.open(spec_to_dict(REFERENCE), num_blocks)
            side.pattern.poison(np.arange(num_blocks))  # takes the page faults

    def addresses(self) -> list[str]:
        return [side.endpoint.address for side in self.sides.values()]

    def on(self, mode: str, method: str, *arguments: Any) -> Any:
        return getattr(self.sides[mode], method)(*arguments)

    def close(self) -> None:
        for side in self.sides.values():
            side.close()


def measure(options: argparse.Namespace) -> Row:
    settings = EndpointSettings(transport=options.transport, device=options.device)
    blocks, rounds = options.blocks_per_transfer, options.warmup_iters + options.benchmark_iters
    seconds: dict[str, list[float]] = {mode: [] for mode in MODES}
    ready: dict[str, dict[str, list[float]]] = {mode: {} for mode in MODES}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        make_prefill, make_decode = (
            _start_daemon(stack, folder / role, settings, 2 * _QUERIES * blocks)
            for role in ("prefill", "decode")
        )
        decode = stack.enter_context(
            closing(Child("decode", make_decode, timeout=_PATIENCE_SECONDS))
        )
        decode.post("addresses")
        prefill = stack.enter_context(closing(make_prefill()))
        for side, address in zip(prefill.sides.values(), decode.result(), strict=True):
            about = side.connect(address)
        streams = ("idle",) if about["device"] == "cpu" else ("idle", "busy")
        for number in range(rounds + min(_READY_ROUNDS, options.benchmark_iters)):
            for mode in MODES if number % 2 else reversed(MODES):
                side = prefill.sides[mode]
                draw = str(number), _QUERIES if number < rounds else 1, blocks, options.pattern
                side.prepare(*draw)
                decode.call("on", mode, "prepare", *draw)
                decode.call("on", mode, "expect")
                if number < rounds:
                    seconds[mode] += side.send()
                    nbytes = side.sent_bytes
                else:
                    stream = streams[number % len(streams)]
                    ready[mode].setdefault(stream, []).extend(_time_ready(side, stream))
                if wrong := decode.call("on", mode, "check"):
                    raise SystemExit(f"{mode}: {wrong}")

    report = {"transport": about["via"], "device": about["device"], "pattern": options.pattern}
    report |= {"bytes_per_iteration": nbytes, "iterations": options.benchmark_iters}
    for mode in MODES:
        kept = seconds[mode][options.warmup_iters :]
        report[mode] = {
            "gb_per_s": nbytes / statistics.mean(kept) / 1e9,
            "p50_ms": statistics.median(kept) * 1e3,
            "ready_us": {name: statistics.median(each) * 1e6 for name, each in ready[mode].items()},
        }
    return report | {"ratio": report["attached"]["gb_per_s"] / report["embedded"]["gb_per_s"]}


def _time_ready(side: Own, stream: str) -> list[float]:
    """Time each `ready` of a transfer in flight. On a busy stream it takes an event."""
    (transfer,) = side.begin()
    if stream == "busy":
        import torch

        torch.cuda._sleep(_BUSY_CYCLES)  # noqa: SLF001
    times = []
    for layer in REFERENCE.held_layers:
        time.sleep(0.0001)  # as an engine computes; the workers then wait, and must be woken
        start = time.perf_counter()
        transfer.ready(layer)
        times.append(time.perf_counter() - start)
    transfer.wait()
    return times


def _start_daemon(
    stack: ExitStack, socket: Path, settings: EndpointSettings, num_blocks: int
) -> partial[Program]:
    """The socket is named after the daemon's role. Return what makes its program."""
    command = [sys.executable, "-m", "kvxfer", socket.name, "--socket", str(socket)]
    command += ["--transport", settings.transport, "--device", settings.device]
    command += ["--max-block-num", str(num_blocks), "--log-level", "warning"]
    command += ["--listen", "127.0.0.1:0"] if socket.name == "decode" else []
    stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
    return partial(Program, Place(socket.name == "prefill", settings), socket, num_blocks)


def _lines(report: Row) -> Iterator[str]:
    yield "{transport} on {device}, {pattern}, {iterations} iterations".format(**report)
    for mode in MODES:
        row = report[mode]
        costs = ", ".join(f"{us:.2f} us ({name} stream)" for name, us in row["ready_us"].items())
        yield f"{mode}  {row['gb_per_s']:8.2f} GB/s  p50 {row['p50_ms']:.3f} ms  ready {costs}"
    yield f"attached / embedded: {report['ratio']:.3f}"


if __name__ == "__main__":
    parser = flags.reference_flags("attached", __doc__)
    parser.add_argument("--blocks-per-transfer", type=flags.at_least(1), default=64)
    parser.add_argument("--warmup-iters", type=flags.at_least(1), default=5)
    parser.add_argument("--benchmark-iters", type=flags.at_least(1), default=20)
    flags.run(parser, measure, _lines)
