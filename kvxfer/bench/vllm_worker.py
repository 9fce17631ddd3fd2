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
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from prometheus_client import CollectorRegistry

from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.layout import Format, Layout
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Chunk, Load, Step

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


def _is_virtual() -> bool:
    segments = torch.cuda.memory_snapshot()
    return all(segment["is_expandable"] for segment in segments)


class _Side:
    """A pool twice as large as the requests, and data that both processes can make."""

    def __init__(self, case: Case, order: str, device: str) -> None:
        self._used = REQUESTS * case.blocks_per_request
        self._num_blocks = 2 * self._used + 1
        shape = (case.layers, self._num_blocks, *case.block)
        pool = paged_cache(order, shape, torch.bfloat16, device)
        if pool.is_cuda and not _is_virtual():
            raise RuntimeError("torch did not put the cache in virtual memory")
        heads, tokens, width = case.block
        form = Format(backend=case.backend, block_size=tokens, shape=(heads, tokens, 2 * width))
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


def _decode(pipe: Connection, case: Case, options: argparse.Namespace) -> None:
    side = _Side(case, case.decode_order, options.device)
    worker = DecodeWorker(side.layout, Settings(transport=options.transport), CollectorRegistry())
    sources = [_receive(pipe)]
    for iteration in range(options.warmups + options.iterations):
        requests, blocks, data = side.next(iteration)
        side.words.zero_()
        side.settle()
        loads = [Load(name, t, [table], 0, sources) for name, (t, table) in requests.items()]
        worker.begin(Step(loads=loads))
        pipe.send(None)
        _receive(pipe)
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
        pipe.send(arrived and not side.words.any())
    worker.close()


def _prefill(pipe: Connection, case: Case, options: argparse.Namespace) -> dict[str, Any]:
    side = _Side(case, case.prefill_order, options.device)
    worker = PrefillWorker(side.layout, Settings(transport=options.transport), CollectorRegistry())
    pipe.send(worker.address)
    times, verified = [], True
    for iteration in range(options.warmups + options.iterations):
        requests, blocks, data = side.next(iteration)
        side.words[:, blocks] = data
        side.settle()
        chunks = [Chunk(name, t, [table], t.num_tokens) for name, (t, table) in requests.items()]
        _receive(pipe)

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
        pipe.send(None)
        verified &= _receive(pipe)
    worker.close()
    nbytes, times = sum(transfer.nbytes for transfer in transfers), times[options.warmups :]
    return {
        "transport": transfers[0].transport,
        "bytes": nbytes * len(times),
        "seconds": sum(times),
        "gb_per_s": nbytes * len(times) / sum(times) / 1e9,
        "p50_ms": float(np.median(times)) * 1e3,
        "verified": verified,
    }


def _receive(pipe: Connection, timeout: float = 2 * TIMEOUT) -> Any:
    if not pipe.poll(timeout):
        raise TimeoutError("the other process is silent")
    return pipe.recv()


def _run(peer: Connection, results: Connection | None, options: argparse.Namespace) -> None:
    """Prefill if it has somewhere to send results, else decode."""
    if options.device != "cpu":
        torch.cuda.set_device(torch.device(options.device).index or 0)
    for name in options.case:
        case = CASES[name]._replace(layers=math.ceil(CASES[name].layers / options.shrink))
        if results is None:
            _decode(peer, case, options)
        else:
            results.send(_prefill(peer, case, options))


def measure(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each case's name and result as it ends."""
    context = multiprocessing.get_context("spawn")
    (one, other), (results, theirs) = context.Pipe(), context.Pipe(duplex=False)
    sides = [
        context.Process(target=_run, args=(*e, options)) for e in ((one, theirs), (other, None))
    ]
    # torch may read this as it is imported, so the children must start with it.
    with mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"):
        for side in sides:
            side.start()
    for end in (one, other, theirs):
        end.close()
    try:
        for name in options.case:
            yield name, _receive(results, 10 * TIMEOUT)
    finally:
        for side in sides:
            side.join(10)
            side.kill()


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
    parser.add_argument("--warmups", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--shrink", type=int, default=1, help="divides the number of layers")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if min(options.iterations, options.shrink) < 1 or options.warmups < 0:
        parser.error("--iterations and --shrink must be positive, and --warmups not negative")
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
