"""Check a case's contenders, then time them in turn."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from kvxfer.bench.kernels.case import OURS, Case, Settings, Step


class WrongResult(Exception):
    """A contender's result differs from plain torch's."""


def measure(case: Case, settings: Settings) -> dict[str, Any]:
    """Return microseconds per call. A `ratio` is that contender's median over ours."""
    on_gpu = settings.device.type == "cuda"
    timers = {}
    for name, step in case.contenders.items():
        if not case.is_right(step):
            raise WrongResult(f"{name} gave a wrong result for {case.kernel}, {case.shape}")
        timers[name] = _graph_timer(case, step) if on_gpu else _host_timer(case, step, case.layers)

    # Taking turns spreads any drift of clocks or temperature over all contenders.
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(5 if settings.quick else 21):
        for name, timer in timers.items():
            label = f"{case.kernel}, {case.shape}: {name}"
            with torch.cuda.nvtx.range(label) if on_gpu else contextlib.nullcontext():
                samples[name].append(timer())

    if case.best_of and (rivals := [x for n, x in samples.items() if n.startswith(case.best_of)]):
        samples[f"best {case.best_of}"] = min(rivals, key=statistics.median)

    results = {}
    for name, times in samples.items():
        p10, *_, p90 = statistics.quantiles(times, n=10, method="inclusive")
        median = statistics.median(times)
        results[name] = {
            "median_us": median,
            "p10_us": p10,
            "p90_us": p90,
            "gb_per_s": case.bytes / median / 1e3,
            "ratio": median / statistics.median(samples[OURS]),
        }
        if case.show_total:
            results[name]["all_layers_us"] = median * case.layers
        if case.show_host and on_gpu:
            results[name]["eager_host_us"] = _host_cost(case, case.contenders[name])
    return {"kernel": case.kernel, "shape": case.shape, "bytes": case.bytes, "results": results}


def _graph_timer(case: Case, step: Step) -> Callable[[], float]:
    # Enough calls that launching the graph itself does not show: 128, or 5 ms of eager ones.
    began = time.perf_counter()
    for layer in range(case.layers):
        step(layer)
    torch.cuda.synchronize()
    rounds = min(5e-3 / (time.perf_counter() - began), 128 / case.layers)
    calls = case.layers * math.ceil(rounds)
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        step(0)
        graph.capture_begin()
        for call in range(calls):
            step(call % case.layers)
        graph.capture_end()
    torch.cuda.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    return timer


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _host_timer(case: Case, step: Step, calls: int) -> Callable[[], float]:
    def timer() -> float:
        start = time.perf_counter()
        for call in range(calls):
            step(call % case.layers)
        return (time.perf_counter() - start) * 1e6 / calls

    return timer


def _host_cost(case: Case, step: Step) -> float:
    timer, times = _host_timer(case, step, 200), []
    for _ in range(15):
        times.append(timer())
        torch.cuda.synchronize()
    return statistics.median(times)
