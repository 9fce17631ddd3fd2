"""The benchmarks. Each returns a report: the host, the path, the limits, and rows of results."""

import importlib.metadata
import importlib.util
import itertools
import logging
import os
import platform
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from kvxfer import CacheSpec, SetupError
from kvxfer.bench.transfer.conversions import Conversions
from kvxfer.bench.transfer.pair import Pair, Row, Workload, microseconds
from kvxfer.bench.transfer.prompts import LLAMA_3_8B, blocks_for
from kvxfer.cache.spec import spec_to_dict
from kvxfer.daemon.settings import REFERENCE
from kvxfer.settings import EndpointSettings

log = logging.getLogger(__name__)
PEERS = ("nixl", "nixl-threads", "mooncake")
SWEEP_LAYERS = 32
SMALL = replace(REFERENCE, num_layers=1, scales=False)
"""A block is 16 KiB each of K and V."""
_SWEEP_TOKENS = 16
_IN_FLIGHT = 8  # small requests of each sender
_SHORT_TOKENS, _SHORT_GAP_SECONDS = 128, 0.01
_Point = tuple[Row, Callable[[Pair], Row]]


def installed(name: str) -> bool:
    return name not in PEERS or bool(importlib.util.find_spec(name.partition("-")[0]))


def reference_workload(pattern: str) -> Workload:
    return Workload(REFERENCE, 512, 4, 64, pattern)


class Bench:
    """`beside` names what runs after kvxfer: `limits`, `checksum`, and any of PEERS."""

    def __init__(
        self, settings: EndpointSettings, to: str | None, beside: Sequence[str] = ()
    ) -> None:
        self._settings, self._to, self._beside = settings, to, beside
        self._about: Row = {}

    def sweep(
        self,
        fragments: Sequence[int],
        patterns: Sequence[str],
        concurrency: Sequence[int],
        nbytes: int,
        seconds: float,
    ) -> Row:
        """A transfer is `nbytes` in 32 layers of K and V, and a fragment is one block of either."""
        points: list[_Point] = []
        for fragment, pattern, requests in itertools.product(fragments, patterns, concurrency):
            blocks, rest = divmod(nbytes, 2 * SWEEP_LAYERS * fragment)
            if rest or not blocks or fragment % _SWEEP_TOKENS:
                raise ValueError(
                    f"a fragment must be a multiple of {_SWEEP_TOKENS} bytes that divides"
                    f" {nbytes // (2 * SWEEP_LAYERS)}, a layer's K, not {fragment}"
                )
            spec = CacheSpec(SWEEP_LAYERS, 1, fragment // _SWEEP_TOKENS, _SWEEP_TOKENS, "uint8")
            work = Workload(spec, 2 * max(concurrency) * blocks, requests, blocks, pattern)
            key = {"fragment": fragment, "pattern": pattern, "concurrency": requests}
            points.append((key, partial(Pair.throughput, work=work, seconds=seconds)))
        rows = self._compare(points)
        return self._report("transfer", rows, limits=self._limits(nbytes), transfer_bytes=nbytes)

    def reference(self, patterns: Sequence[str], seconds: float) -> Row:
        def measure(work: Workload, pair: Pair) -> Row:
            row = pair.throughput(work, seconds, fresh=True)
            return row | {"ready": _ready_cost(pair)} if pair.own else row

        works = list(map(reference_workload, patterns))
        rows = self._compare([({"pattern": w.pattern}, partial(measure, w)) for w in works])
        return self._report("reference", rows, limits=self._limits(works[0].nbytes))

    def latency(self, requests: int, idle: int = 0) -> Row:
        """One block of one layer at a time, into blocks that were expected beforehand.

        With `idle`, kvxfer is timed again beside so many transfers that have no layer ready.
        """
        work = Workload(SMALL, requests + idle, requests, 1, "scattered")

        def measure(pair: Pair) -> Row:
            pair.open(work)
            pair.prepare(replace(work, requests=min(requests, 100)), "one by one")
            pair.send()
            pair.prepare(work, "one by one")
            spent = pair.send()
            return {"via": pair.about["via"], **microseconds(spent), "verified": pair.verified()}

        rows = self._compare([({"idle": 0} if idle else {}, measure)])
        if idle:
            with Pair("kvxfer", self._settings, self._to) as pair:
                pair.open(work)
                pair.both("begin_idle", idle)
                row = {"library": "kvxfer", "idle": idle, **measure(pair)}
                row["verified"] &= pair.both("end_idle")[1] is None
            rows.insert(1, row)
        return self._report("latency", rows)

    def prompt(self, lengths: Sequence[int], runs: int) -> Row:
        """One prompt at a time, with both programs idle and with both busy, in turns."""
        rows = []
        with self._open_for_prompts(max(lengths)) as pair:
            for tokens in lengths:
                ways = {
                    name: partial(pair.time_prompts, [tokens], busy=name == "busy")
                    for name in ("idle", "busy")
                }
                nbytes = tokens * LLAMA_3_8B.block_bytes // LLAMA_3_8B.block_size
                for name, (spent, verified) in _in_turns(ways, runs).items():
                    ms = [1e3 * seconds for (seconds,) in spent]
                    row: Row = {"tokens": tokens, "programs": name, "ms": statistics.median(ms)}
                    row |= {"least_ms": min(ms), "most_ms": max(ms)}
                    rows.append(row | {"gb_per_s": nbytes / row["ms"] / 1e6, "verified": verified})
        return self._report("prompt", rows)

    def overtake(self, tokens: int, runs: int) -> Row:
        """A long prompt alone, and with a short one sent just after it, in turns."""
        with self._open_for_prompts(tokens) as pair:
            ways = {
                "alone": partial(pair.time_prompts, [tokens]),
                "followed": partial(pair.time_prompts, [tokens, _SHORT_TOKENS], _SHORT_GAP_SECONDS),
            }
            (alone, right), (followed, also_right) = _in_turns(ways, runs).values()
        alone_ms = 1e3 * statistics.median(long for (long,) in alone)
        long_ms, short_ms = (1e3 * statistics.median(each) for each in zip(*followed, strict=True))
        row: Row = {"tokens": tokens, "alone_ms": alone_ms, "long_ms": long_ms}
        row |= {"slowdown_percent": 100 * (long_ms / alone_ms - 1), "short_ms": short_ms}
        row |= {"short_share": statistics.median(short / long for long, short in followed)}
        return self._report("overtake", [row | {"verified": right and also_right}])

    def convert(self, names: Sequence[str], tokens: int, runs: int) -> Row:
        with Conversions(self._settings) as conversions:
            rows = list(conversions.measure(names, tokens, runs))
        self._about = conversions.about
        return self._report("convert", rows)

    def requests(self, crowds: Sequence[int], seconds: float) -> Row:
        """One-block requests from many processes. The receiver expects each when it is offered."""
        rows, spec, ramp = [], spec_to_dict(SMALL), 0.3
        for count in crowds:
            with Pair("crowd", self._settings, self._to) as pair:
                sources = [pair.source, *(pair.another_source() for _ in range(count - 1))]
                address = pair.destination.call("open", spec, 4 * _IN_FLIGHT * count)
                for number, source in enumerate(sources):
                    source.call("open", spec, 1)
                    self._about = source.call("connect", address)
                    source.call("prepare", str(number), 1, 1, "first")
                for source in sources:
                    source.post("flood", seconds + 2 * ramp, _IN_FLIGHT)
                rate = pair.destination.call("count", ramp, seconds)
                for source in sources:
                    source.result()
                rows.append({"senders": count, "per_second": rate, "verified": pair.verified()})
        return self._report("requests", rows)

    def overlap(self, pattern: str, compute: float, iterations: int) -> Row:
        """The reference workload from an engine whose layers take `compute` times their travel."""
        work, rows = reference_workload(pattern), []
        with Pair("kvxfer", self._settings, self._to) as pair:
            alone = work.nbytes / pair.throughput(work, 0.3)["gb_per_s"] / 1e9
            self._about = pair.about
            for kind in ("python",) if pair.about["device"] == "cpu" else ("python", "kernel"):
                pair.source.call("build_engine", kind, compute * alone / work.spec.num_layers)
                pair.prepare(work, "streamed")
                runs = [  # in turns, so that a drifting clock speed affects both alike
                    (pair.source.call("prefill", False)[0], *pair.send("prefill", True))
                    for _ in range(iterations)
                ]
                idle, loaded, tail = map(statistics.median, zip(*runs, strict=True))
                row = {"compute": kind, "unoverlapped_ms": alone * 1e3, "tail_ms": tail * 1e3}
                row |= {"tail_percent": 100 * tail / alone, "loop_ms": idle * 1e3}
                row |= {"slowdown_percent": 100 * (loaded / idle - 1), "verified": pair.verified()}
                rows.append(row)
        return self._report("overlap", rows)

    def footprint(self, seconds: float) -> Row:
        """Each side's memory and idle CPU after the reference workload, and after ten times it."""
        rows = []
        for blocks in (64, 640):
            with Pair("kvxfer", self._settings, self._to) as pair:
                work = Workload(REFERENCE, 4 * blocks, 4, blocks, "scattered")
                verified, self._about = pair.throughput(work, 0.1)["verified"], pair.about
                sides = zip(("sender", "receiver"), pair.both("footprint", seconds), strict=True)
                for name, (mib, cpu) in sides:
                    row = {"end": name, "pool_blocks": work.pool_blocks, "private_mib": mib}
                    rows.append(row | {"idle_cpu_percent": 100 * cpu, "verified": verified})
        return self._report("footprint", rows)

    @contextmanager
    def _open_for_prompts(self, longest: int) -> Iterator[Pair]:
        # A random order scatters the blocks of even a full pool, so it needs little spare room.
        blocks = blocks_for(longest) + 8 * blocks_for(_SHORT_TOKENS)
        with Pair("prompts", self._settings, None) as pair:
            pair.open(Workload(LLAMA_3_8B, blocks, 1, blocks, "scattered"))
            self._about = pair.about
            yield pair

    def _compare(self, points: Sequence[_Point]) -> list[Row]:
        """One library at a time, as an idle one may still poll. Only kvxfer's failure is fatal."""
        rows: list[Row] = []
        for name in ("kvxfer", *(name for name in self._beside if name != "limits")):
            waiting = list(points)
            while waiting:
                log.info("measuring %s", name)
                with Pair(name, self._settings, self._to) as pair:
                    try:
                        while waiting:
                            key, measure = waiting.pop(0)
                            rows.append({"library": name, **key, **measure(pair)})
                    except SetupError as error:
                        if pair.own:
                            raise
                        log.warning("%s failed: %s", name, error)
                        rows.append({"library": name, **key, "error": str(error)})
                        waiting = waiting if pair.about else []  # it cannot even start
            if name == "kvxfer":  # the others take the same path
                self._about = pair.about
                device = pair.about["device"] if not self._to else self._settings.device
                self._settings = replace(self._settings, transport=pair.about["via"], device=device)
        return rows

    def _limits(self, nbytes: int) -> dict[str, float]:
        """In GB/s. A first pass is left out as a warm-up."""
        limits: dict[str, float] = {}
        if "limits" not in self._beside:
            return limits

        def note(name: str, spent: list[float]) -> None:
            limits[name] = nbytes / statistics.median(spent[1:]) / 1e9

        on_gpu = self._about["device"] != "cpu"
        if self._settings.transport in ("shm", "cuda-ipc"):
            with Pair("limits", self._settings, None) as pair:
                spent = pair.source.call("copy", nbytes, 21 if on_gpu else 6)
            note("device copy" if on_gpu else "memcpy", spent)
        if self._settings.transport in ("tcp", "rdma"):
            with Pair("limits", replace(self._settings, device="cpu"), self._to) as pair:
                port = pair.destination.call("listen")
                many = self._settings.tcp_streams or min(8, len(os.sched_getaffinity(0)))
                for streams in sorted({1, many}):
                    spent, _ = pair.both("stream", port, streams, nbytes, 6)
                    note(f"{streams} raw TCP stream{'s' * (streams > 1)}", spent)
        return limits

    def _report(self, benchmark: str, rows: list[Row], **more: object) -> Row:
        packages = importlib.metadata.distributions()
        names = ("kvxfer", *(name.partition("-")[0] for name in self._beside if name in PEERS))
        return {
            "benchmark": benchmark,
            "transport": self._about["via"],
            "why": self._about["why"],
            "device": self._about["device"].partition(":")[0],
            "hosts": 2 if self._to else 1,
            "cores": len(os.sched_getaffinity(0)),
            "python": platform.python_version(),
            "versions": {p.name: p.version for p in packages if (p.name or "").startswith(names)},
            **more,
            "rows": rows,
        }


def _in_turns(
    ways: Mapping[str, Callable[[], tuple[list[float], bool]]], runs: int
) -> dict[str, tuple[list[list[float]], bool]]:
    """Return each way's seconds in each run, and whether all its data was right.

    They take turns, so that a drifting host affects all alike. The first turn is a warm-up.
    """
    turns = [{name: way() for name, way in ways.items()} for _ in range(1 + runs)]
    return {
        name: ([turn[name][0] for turn in turns[1:]], all(turn[name][1] for turn in turns))
        for name in ways
    }


def _ready_cost(pair: Pair) -> Row:
    """Of one call for all four requests: on a GPU, with its stream idle and busy."""
    streams = ("host",) if pair.about["device"] == "cpu" else ("idle stream", "busy stream")
    return {
        name: microseconds(
            [s for _ in range(3) for s in pair.send("ready_seconds", "busy" in name)]
        )
        for name in streams
    }
