"""Transfers between unlike shapes, each timed beside one between like shapes.

Every rank is a process. For like shapes, prefill has decode's ranks, and decode prefill's dtype.
"""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from kvxfer import CacheGroup, CacheSpec, StatePart, StaticScales
from kvxfer.bench.transfer.pair import Row
from kvxfer.bench.transfer.prompts import LLAMA_3_8B
from kvxfer.bench.transfer.side import Place
from kvxfer.bench.transfer.workers import Worker
from kvxfer.settings import EndpointSettings

_PAUSE_SECONDS = 0.03  # in which every source hears when to start
_TOKENS_TO_A_STATE = 1024  # so that states and prompts come to about as many bytes


def _states(layers: int, projections: list[StatePart], recurrent: StatePart) -> CacheSpec:
    """The convolution keeps three tokens. A float32 counts as two items."""
    parts = [*projections * 3, recurrent]
    group = CacheGroup("states", range(layers), state=True, state_parts=parts)
    return CacheSpec(layers, 1, 1, 2**30, "bfloat16", groups=[group])


def _fp8(scales: StaticScales) -> CacheSpec:
    return replace(LLAMA_3_8B, dtype="fp8", quantize=True, static_scales=[scales] * 32)


_KEYS, _GROUP = StatePart(16, 128), StatePart(1, 128)
_DELTA = _states(36, [_KEYS, _KEYS, StatePart(32, 128)], StatePart(32, 2 * 128 * 128))
_MAMBA = _states(24, [StatePart(128, 64), _GROUP, _GROUP], StatePart(128, 2 * 64 * 128))
_MLA = CacheSpec(61, 1, 576, 64, "bfloat16", mla=True)
_MLA_BY_4 = replace(_MLA, tp_size=4, cp_size=4)
_UNEQUAL = CacheSpec(48, 4, 192, 16, "bfloat16", v_head_dim=128)
_BY_HEAD = [0.02 + 0.003 * head for head in range(8)]
CASES = {
    "gated delta states, TP 2 to 1": (replace(_DELTA, tp_size=2), _DELTA),
    "gated delta states, TP 1 to 2": (_DELTA, replace(_DELTA, tp_size=2)),
    "Mamba-2 states, TP 4 to 2": (replace(_MAMBA, tp_size=4), replace(_MAMBA, tp_size=2)),
    "MLA, CP 4 to 1": (_MLA_BY_4, _MLA),
    "MLA, CP 1 to 4": (_MLA, _MLA_BY_4),
    "MLA, CP 4 by 64 to 2 by 1": (
        replace(_MLA_BY_4, cp_interleave=64),
        replace(_MLA, tp_size=2, cp_size=2),
    ),
    "unequal K and V, TP 2 to 1": (replace(_UNEQUAL, tp_size=2), _UNEQUAL),
    "bf16 into fp8": (LLAMA_3_8B, _fp8(StaticScales(0.03, 0.05))),
    "bf16 into fp8, scales by head": (LLAMA_3_8B, _fp8(StaticScales(_BY_HEAD, _BY_HEAD))),
}


class _Timed(NamedTuple):
    ms: float
    nbytes: int
    verified: bool


class Conversions(ExitStack):
    def __init__(self, settings: EndpointSettings) -> None:
        super().__init__()
        self._settings, self._names = settings, map(str, itertools.count())
        self._workers: dict[bool, list[Worker]] = {True: [], False: []}
        self.about: Row = {}

    def measure(self, names: Sequence[str], tokens: int, runs: int) -> Iterator[Row]:
        for name in names:
            src, dst = CASES[name]
            like = replace(dst, dtype=src.dtype, quantize=False, static_scales=None)
            alike, unlike = self._time(like, like, tokens, runs), self._time(src, dst, tokens, runs)
            yield {
                "conversion": name,
                "mib": unlike.nbytes / 2**20,
                "ms": unlike.ms,
                "like_ms": alike.ms,
                "speed_over_like": alike.ms / unlike.ms,
                "verified": alike.verified and unlike.verified,
            }

    def _time(self, src: CacheSpec, dst: CacheSpec, tokens: int, runs: int) -> _Timed:
        """From the first `send` until the last rank has all. The first run is a warm-up."""
        requests = -(-tokens // _TOKENS_TO_A_STATE) if src.held_groups[0].state else 1
        sources, _ = self._open(True, src, requests, tokens)
        destinations, addresses = self._open(False, dst, requests, tokens)
        self.about = _all(sources, "join", addresses)[0]
        _all(sources + destinations, "draw")
        spent = []
        for name in itertools.islice(self._names, 1 + runs):
            _all(destinations, "expect_all", name)
            for worker in destinations:
                worker.post("arrival")
            began = min(_all(sources, "send_at", name, time.monotonic() + _PAUSE_SECONDS))
            ends, sizes = zip(*(worker.result() for worker in destinations), strict=True)
            spent.append(max(ends) - began)
        verified = not any(_all(destinations, "check"))
        return _Timed(1e3 * statistics.median(spent[1:]), sum(sizes), verified)

    def _open(
        self, sending: bool, spec: CacheSpec, requests: int, tokens: int
    ) -> tuple[list[Worker], list[str]]:
        workers = self._workers[sending]
        while len(workers) < spec.tp_size:
            workers.append(Worker("rank", Place(sending, self._settings)))
            self.callback(workers[-1].close)
        ranks = workers[: spec.tp_size]
        for rank, worker in enumerate(ranks):
            worker.post("open_rank", replace(spec, tp_rank=rank), requests, tokens)
        return ranks, [worker.result() for worker in ranks]


def _all(workers: Sequence[Worker], method: str, *arguments: object) -> list[Any]:
    for worker in workers:
        worker.post(method, *arguments)
    return [worker.result() for worker in workers]
