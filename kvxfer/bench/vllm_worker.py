"""The vLLM connector's workers, in two processes, beside the reference workload.

The caches are shaped and strided as vLLM's GPU back ends make them. On a GPU they are virtual
memory, as vLLM's is. vLLM itself is not needed.

    python -m kvxfer.bench.vllm_worker [--device cpu] [--json]
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from prometheus_client import CollectorRegistry

from kvxfer.bench.flags import at_least
from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.formats import Format
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Chunk, Load, Step
from kvxfer.util.process import Child

REQUESTS = 4
TIMEOUT = 120


class Case(NamedTuple):
    """Each moves about as many bytes as the reference workload."""

    backend: str
    prefill_order: str
    decode_order: str
    layers: int = 32
    block: tuple[int, int, int] = (8, 16, 256)
    """Heads, tokens, and bfloat16 values in a row. The default is Llama 3 8B's."""
    blocks_per_request: int = 64


CASES = {
    "reference shape": Case("FLASH_ATTN", "LBNHC", "LBNHC", 61, (1, 64, 256)),
    "FlashAttention": Case("FLASH_ATTN", "LBNHC", "LBNHC"),
    "FlashInfer": Case("FLASHINFER", "LBHNC", "LBHNC"),
    "blocks outermost": Case("FLASHINFER", "BLHNC", "BLHNC"),
    "heads outermost": Case("TRITON_ATTN", "LHBNC", "LHBNC"),
    "converted": Case("FLASH_ATTN", "LBNHC", "LBHNC"),
    "MLA": Case("FLASHMLA", "LBNHC", "LBNHC", 61, (1, 64, 576), 28),
}


def paged_cache(order: str, shape: Sequence[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    """Return zeros shaped [L, B, H, N, C], which lie in memory in the given order of axes."""
    sizes = dict(zip("LBHNC", shape, strict=True))
    memory = torch.zeros([sizes[axis] for axis in order], dtype=dtype, device=device)
    return memory.permute([order.index(axis) for axis in "LBHNC"])


class _Side:
    """A pool twice as large as the requests, and data that both processes can make."""

    def __init__(self, case: Case, order: str, device: str) -> None:
        self._used = REQUESTS * case.blocks_per_request
        self._num_blocks = 2 * self._used + 1
        shape = (case.layers, self._num_blocks, *case.block)
        pool = paged_cache(order, shape, torch.bfloat16, device)
        if pool.is_cuda and not all(each["is_expandable"] for each in torch.cuda.memory_snapshot()):
            raise RuntimeError("torch did not put the cache in virtual memory")
        heads, tokens, width = case.block
        k_width = 0 if "MLA" in case.backend else width // 2
        block = heads, tokens, 2 * width
        form = Format(backend=case.backend, block_size=tokens, shape=block, k_width=k_width)
        tensors = {f"layers.{layer}.attn": view for layer, view in enumerate(pool)}
        self.layout = Layout(dict.fromkeys(tensors, form), tensors, self._num_blocks, model="")
        self.num_tokens = case.blocks_per_request * tokens
        self.words = pool.view(torch.int64)
        self._data = torch.empty_like(self.words[:, : self._used]).contiguous()
        self._data.random_(generator=torch.Generator(device).manual_seed(0))
        self._random = np.random.default_rng()

    def next(self, iteration: int) -> tuple[dict[str, tuple[TransferKey, list[int]]], Any, Any]:
        """Return fresh requests, all their scattered blocks, and their data."""
        blocks = 1 + self._random.permutation(self._num_blocks - 1)[: self._used]
        requests = {
            f"{iteration}-{i}": (TransferKey(f"{iteration}-{i}", self.num_tokens, b"tag"), table)
            for i, table in enumerate(blocks.reshape(REQUESTS, -1).tolist())
        }
        return requests, torch.from_numpy(blocks).to(self.words.device), self._data.add_(1)

    def settle(self) -> None:
        if self.words.is_cuda:
            torch.cuda.synchronize(self.words.device)


class _Process:
    """Runs one side of each case, in step with the process at the far side of `peer`."""

    def __init__(self, peer: Connection, options: argparse.Namespace) -> None:
        self._peer, self._device, self._warmups = peer, options.device, options.warmups
        self._rounds = range(options.warmups + options.iterations)
        self._settings = Settings(transport=options.transport)
        if options.device != "cpu":
            torch.cuda.set_device(torch.device(options.device).index or 0)

    def decode(self, case: Case) -> None:
        side = _Side(case, case.decode_order, self._device)
        worker = DecodeWorker(side.layout, self._settings, CollectorRegistry())
        sources = [self._receive()]
        for iteration in self._rounds:
            requests, blocks, data = side.next(iteration)
            side.words.zero_()
            side.settle()
            loads = [Load(id, t, [table], 0, sources) for id, (t, table) in requests.items()]
            worker.begin(Step(loads=loads))
            self._peer.send(None)
            self._receive()
            loaded: set[str] = set()
            deadline = time.monotonic() + TIMEOUT
            while loaded != requests.keys() and time.monotonic() < deadline:
                ended, failed = worker.finished()
                if failed:
                    raise RuntimeError(f"the loads of {failed} failed")
                loaded |= ended
                time.sleep(0.001)
            arrived = loaded == requests.keys() and torch.equal(side.words[:, blocks], data)
            side.words[:, blocks] = 0
            self._peer.send(arrived and not side.words.any())
        worker.close()

    def prefill(self, case: Case) -> dict[str, Any]:
        side = _Side(case, case.prefill_order, self._device)
        worker = PrefillWorker(side.layout, self._settings, CollectorRegistry())
        self._peer.send(worker.address)
        times, verified = [], True
        for iteration in self._rounds:
            requests, blocks, data = side.next(iteration)
            side.words[:, blocks] = data
            side.settle()
            chunks = [Chunk(id, t, [table], t.num_tokens) for id, (t, table) in requests.items()]
            self._receive()

            start = time.perf_counter()
            worker.begin(Step(chunks=chunks))
            for name in side.layout.layers:
                worker.save(name)
            worker.end()
            for transfer in (transfers := worker.transfers):
                transfer.wait()
            times.append(time.perf_counter() - start)

            worker.begin(Step(held=list(requests)))
            verified &= worker.finished() == requests.keys()
            self._peer.send(None)
            verified &= self._receive()
        worker.close()
        nbytes, times = sum(transfer.nbytes for transfer in transfers), times[self._warmups :]
        return {
            "transport": transfers[0].transport,
            "bytes": nbytes * len(times),
            "seconds": sum(times),
            "gb_per_s": nbytes * len(times) / sum(times) / 1e9,
            "p50_ms": float(np.median(times)) * 1e3,
            "verified": verified,
        }

    def close(self) -> None:
        self._peer.close()

    def _receive(self) -> Any:
        if not self._peer.poll(2 * TIMEOUT):
            raise TimeoutError("the other process is silent")
        return self._peer.recv()


def measure(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each case's name and result as it ends."""
    # torch may read this as it is imported, so the children must start with it.
    expandable = mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    with ExitStack() as stack:
        sides = {}
        for role, peer in zip(("prefill", "decode"), multiprocessing.Pipe(), strict=True):
            with peer, expandable:
                # An exception ends its process, which the other one notices at once.
                make = partial(_Process, peer, options)
                sides[role] = Child(role, make, timeout=10 * TIMEOUT, passed_on=())
            stack.callback(sides[role].close, 10)
        for name in options.case:
            case = CASES[name]._replace(layers=math.ceil(CASES[name].layers / options.shrink))
            for role, side in sides.items():
                side.post(role, case)
            yield name, sides["prefill"].result()
            sides["decode"].result()


def reference(options: argparse.Namespace) -> dict[str, Any]:
    flags = {
        "device": options.device,
        "transport": options.transport,
        "pattern": "scattered",
        "num_layers": math.ceil(61 / options.shrink),
        "warmup_iters": options.warmups,
        "benchmark_iters": options.iterations,
    }
    command = [sys.executable, "-m", "kvxfer", "loopback", "--json"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    report: dict[str, Any] = json.loads(subprocess.check_output(command))
    return report


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--transport", help="default: cuda-ipc on a GPU, else shm")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--warmups", type=at_least(0), default=5)
    parser.add_argument("--iterations", type=at_least(1), default=20)
    parser.add_argument(
        "--shrink", type=at_least(1), default=1, help="divides the number of layers"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    options.case = options.case or list(CASES)
    options.transport = options.transport or ("shm" if options.device == "cpu" else "cuda-ipc")
    return options


def main() -> int:
    options = parse()
    plain, results = reference(options), {}
    for name, result in itertools.chain([("reference workload", plain)], measure(options)):
        result["of_reference"] = result["gb_per_s"] / plain["gb_per_s"]
        results[name] = result
        print(
            f"{name:20} {result['transport']:9} {result['gb_per_s']:8.2f} GB/s "
            f"{result['of_reference']:5.2f}  {'verified' if result['verified'] else 'WRONG'}",
            file=sys.stderr if options.json else sys.stdout,
            flush=True,
        )
    if options.json:
        print(json.dumps(results))
    return 0 if all(result["verified"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
