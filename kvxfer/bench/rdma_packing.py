"""How fast a GPU packs small fragments for a NIC, alone and while it multiplies matrices."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kvxfer import CacheSpec, KVCache
from kvxfer.bench.rdma_rig import Rig
from kvxfer.native import _fake_verbs
from kvxfer.settings import Network

_MODEL = CacheSpec(80, 8, 128, 16, "bfloat16")  # Llama-70B's
_BLOCKS = 512
# The sizes of tensor parallelism, at prefill and at decode, that give each size of fragment.
_CASES = {
    "256 B at the sender": (1, 8),
    "256 B at the receiver": (8, 1),
    "1 KiB at the sender": (1, 2),
    "4 KiB on both sides": (8, 8),
}
_MATRIX, _PRODUCTS = 4096, 2000


def measure() -> Iterator[dict[str, Any]]:
    """One request of 8,192 tokens in scattered blocks. No byte crosses the stand-in for the NIC."""
    busy = _Products()
    for name, sizes in _CASES.items():
        src, dst = (KVCache.allocate(replace(_MODEL, tp_size=n), _BLOCKS, "cuda") for n in sizes)
        nbytes = min(src.nbytes, dst.nbytes)
        tables = [np.random.default_rng(n).permutation(_BLOCKS).astype(np.int32) for n in (0, 1)]
        for rings in (True, False):
            options = {"write": _fake_verbs.HEADERS_ONLY, "paths": Network().queue_pairs}
            with Rig(src.memory, dst.memory, rings=rings, **options) as rig:  # type: ignore[arg-type]

                def move(received: bool) -> None:
                    tokens = _BLOCKS * _MODEL.block_size
                    rig.move([(tables[0], tables[1])], tokens, received=received)  # noqa: B023

                pack, both = (_seconds(lambda: move(each)) for each in (False, True))  # noqa: B023
                beside, slowdown = busy.beside(lambda: move(False))
            yield {
                "fragments": name,
                "ring": "GPU" if rings else "host",
                "pack_gb_per_s": nbytes / pack / 1e9,
                "pack_and_unpack_gb_per_s": nbytes / both / 1e9,
                "busy_pack_gb_per_s": nbytes / beside / 1e9,
                "busy_slowdown": slowdown,
                "plain_copy_gb_per_s": _plain_copy(nbytes),
            }


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _plain_copy(nbytes: int) -> float:
    a, b = torch.empty(2, nbytes, dtype=torch.uint8, device="cuda")

    def copy() -> None:
        b.copy_(a)
        torch.cuda.synchronize()

    return nbytes / _seconds(copy) / 1e9


class _Products:
    """Replayed as a graph, so that the GPU is busy while Python is not."""

    def __init__(self) -> None:
        self._a, self._b = a, b = torch.randn(
            2, _MATRIX, _MATRIX, dtype=torch.bfloat16, device="cuda"
        )
        torch.mm(a, b)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for _ in range(_PRODUCTS):
                torch.mm(a, b)

    def beside(self, work: Callable[[], None]) -> tuple[float, float]:
        """Return the mean seconds of `work`, repeated meanwhile, and the products' slowdown."""
        alone, _ = self._run(lambda: time.sleep(0.001))
        seconds, each = self._run(work)
        return each, seconds / alone - 1

    def _run(self, work: Callable[[], None]) -> tuple[float, float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        start.record()
        self._graph.replay()
        end.record()
        times = [time.perf_counter()]
        while not end.query():
            work()
            times.append(time.perf_counter())
        times = times[:-1] if len(times) > 2 else times  # the last one outlasted the products
        return start.elapsed_time(end) / 1e3, (times[-1] - times[0]) / (len(times) - 1)
