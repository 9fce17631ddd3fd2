"""The reference workload through attached clients, beside the same through embedded ends.

One prefill and one decode program each hold both kinds of end, and iterations alternate between
the two, so that both meet the same machine. Decode checks every byte, outside the timed part.
"""

import argparse
import gc
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import kvxfer
from kvxfer.daemon.allocator import BlockAllocator, Table
from kvxfer.daemon.ranks import pick_device
from kvxfer.daemon.settings import REFERENCE
from kvxfer.settings import TRANSPORTS
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.settings import PATTERNS
from kvxfer.workload.synthetic import timed_send

MODES = ("embedded", "attached")
_QUERIES = 4
_PATIENCE_SECONDS = 120
_READY_ROUNDS = 10
_BUSY_CYCLES = 200_000_000  # outlasts a transfer's announcements


class Program:
    """One side, with an embedded end and an attached one."""

    def __init__(self, role: str, options: argparse.Namespace, folder: Path) -> None:
        device = pick_device(options.device, options.transport)
        cache = kvxfer.KVCache.allocate(REFERENCE, _pool_blocks(options), device)
        kind: Any = kvxfer.Sender if role == "prefill" else kvxfer.Receiver
        client = kvxfer.attach(folder / role, _PATIENCE_SECONDS)
        client.allocate(cache.num_blocks)  # all of them, to hand out as an engine does
        self.ends: dict[str, Any] = {"embedded": kind(cache, transport=options.transport)}
        self.ends["attached"] = client
        self._patterns = {mode: Pattern(end.cache) for mode, end in self.ends.items()}
        for pattern in self._patterns.values():
            pattern.poison(np.arange(cache.num_blocks))  # takes the page faults
        self._options, self._allocator = options, BlockAllocator(cache.num_blocks)
        self._tables: dict[str, Table] = {}
        self.num_tokens: int = options.blocks_per_transfer * REFERENCE.block_size
        gc.freeze()

    def addresses(self) -> dict[str, str]:
        return {mode: end.address for mode, end in self.ends.items()}

    def fill(self, mode: str, ids: list[str]) -> dict[str, Table]:
        for id, table in self._draw(mode, ids).items():
            self._patterns[mode].fill(id, table, self.num_tokens)
        return self._tables

    def expect(self, mode: str, ids: list[str]) -> None:
        end = self.ends[mode]
        for table in self._draw(mode, ids).values():
            self._patterns[mode].poison(table)
        self._expected = [end.expect(id, t, self.num_tokens) for id, t in self._tables.items()]
        end.offers()  # whose answer shows that a daemon has the reservations

    def check(self, mode: str) -> str | None:
        for transfer in self._expected:
            transfer.wait()
        check = self._patterns[mode].check
        found = (check(id, table, self.num_tokens) for id, table in self._tables.items())
        return next(filter(None, found), None)

    def close(self) -> None:
        for end in self.ends.values():
            end.close()

    def _draw(self, mode: str, ids: list[str]) -> dict[str, Table]:
        self.ends[mode].finished()
        for table in self._tables.values():
            self._allocator.free(table)
        counts = [self._options.blocks_per_transfer] * len(ids)
        tables = self._allocator.reserve(counts, self._options.pattern).result()
        self._tables = dict(zip(ids, tables, strict=True))
        return self._tables


def measure(options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for role in ("prefill", "decode"):
            stack.enter_context(_daemon(role, options, folder))
        pipe = stack.enter_context(_decode_process(options, folder))
        prefill = Program("prefill", options, folder)
        stack.callback(prefill.close)

        def decode(*request: object) -> Any:
            pipe.send(request)
            if not pipe.poll(_PATIENCE_SECONDS):
                raise TimeoutError("the decode program does not answer")
            return pipe.recv()

        addresses = decode("addresses")
        seconds: dict[str, list[float]] = {mode: [] for mode in MODES}
        ready: dict[str, dict[str, list[float]]] = {mode: {} for mode in MODES}
        streams = ("idle",) if prefill.ends["attached"].cache.device == "cpu" else ("idle", "busy")
        timed = options.warmup_iters + options.benchmark_iters
        for number in range(timed + min(_READY_ROUNDS, options.benchmark_iters)):
            for mode in MODES if number % 2 else reversed(MODES):
                sender, to = prefill.ends[mode], addresses[mode]
                ids = [f"{number}-{query}" for query in range(_QUERIES if number < timed else 1)]
                tables = prefill.fill(mode, ids)
                decode("expect", mode, ids)
                if number < timed:
                    took, transfers = timed_send(sender, to, tables, prefill.num_tokens)
                    seconds[mode].append(took)
                else:
                    stream = streams[number % len(streams)]
                    transfer = sender.send(ids[0], to, tables[ids[0]], prefill.num_tokens)
                    ready[mode].setdefault(stream, []).extend(_time_ready(transfer, stream))
                if wrong := decode("check", mode):
                    raise SystemExit(f"{mode}: {wrong}")

    nbytes = sum(transfer.nbytes for transfer in transfers)
    report: dict[str, Any] = {
        "transport": transfers[0].transport,
        "device": sender.cache.device,
        "pattern": options.pattern,
        "bytes_per_iteration": nbytes,
        "iterations": options.benchmark_iters,
    }
    for mode in MODES:
        kept = seconds[mode][options.warmup_iters :]
        report[mode] = {
            "gb_per_s": nbytes / statistics.mean(kept) / 1e9,
            "p50_ms": statistics.median(kept) * 1e3,
            "ready_us": {name: statistics.median(each) * 1e6 for name, each in ready[mode].items()},
        }
    return report | {"ratio": report["attached"]["gb_per_s"] / report["embedded"]["gb_per_s"]}


def _time_ready(transfer: kvxfer.Transfer, stream: str) -> list[float]:
    """Time each `ready` of a transfer in flight. On a busy stream it takes an event."""
    if stream == "busy":
        import torch

        torch.cuda._sleep(_BUSY_CYCLES)
    times = []
    for layer in REFERENCE.held_layers:
        time.sleep(0.0001)  # as an engine computes; the lanes then wait, and must be woken
        start = time.perf_counter()
        transfer.ready(layer)
        times.append(time.perf_counter() - start)
    transfer.wait()
    return times


def _pool_blocks(options: argparse.Namespace) -> int:
    return int(2 * _QUERIES * options.blocks_per_transfer)


@contextmanager
def _daemon(role: str, options: argparse.Namespace, folder: Path) -> Iterator[None]:
    command = [sys.executable, "-m", "kvxfer", role, "--socket", str(folder / role)]
    command += ["--transport", options.transport, "--device", options.device]
    command += ["--max-block-num", str(_pool_blocks(options)), "--log-level", "warning"]
    command += ["--listen", "127.0.0.1:0"] if role == "decode" else []
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def _decode_process(options: argparse.Namespace, folder: Path) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve_decode, args=(theirs, options, folder))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(10)
        process.kill()


def _serve_decode(pipe: Connection, options: argparse.Namespace, folder: Path) -> None:
    program = Program("decode", options, folder)
    try:
        while True:
            name, *arguments = pipe.recv()
            pipe.send(getattr(program, name)(*arguments))
    except EOFError:
        program.close()


def _count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kvxfer.bench.attached", description=__doc__)
    parser.add_argument("--transport", default="auto", choices=TRANSPORTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pattern", default="scattered", choices=PATTERNS)
    parser.add_argument("--blocks-per-transfer", type=_count, default=64)
    parser.add_argument("--warmup-iters", type=_count, default=5)
    parser.add_argument("--benchmark-iters", type=_count, default=20)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        report = measure(options)
    except (ValueError, kvxfer.SetupError, kvxfer.TransferError) as error:
        raise SystemExit(f"error: {error}") from None
    if options.json:
        return print(json.dumps(report))
    print("{transport} on {device}, {pattern}, {iterations} iterations".format(**report))
    for mode in MODES:
        row = report[mode]
        costs = ", ".join(f"{us:.2f} us ({name} stream)" for name, us in row["ready_us"].items())
        print(f"{mode}  {row['gb_per_s']:8.2f} GB/s  p50 {row['p50_ms']:.3f} ms  ready {costs}")
    print(f"attached / embedded: {report['ratio']:.3f}")


if __name__ == "__main__":
    main()
