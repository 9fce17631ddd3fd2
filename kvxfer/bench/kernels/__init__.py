"""Time `kvxfer.kernels` beside plain torch and whichever peers are installed."""

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from kvxfer.bench.kernels import append, attention, rope, store
from kvxfer.bench.kernels.case import OURS, Case, Settings
from kvxfer.bench.kernels.timing import WrongResult, measure

__all__ = ["KERNELS", "OURS", "Settings", "WrongResult", "run"]

KERNELS: dict[str, Callable[[Settings], Iterator[Case]]] = {
    "store": store.cases,
    "append": append.cases,
    "positions": append.position_cases,
    "rope": functools.partial(rope.cases, store=False),
    "rope_store": functools.partial(rope.cases, store=True),
    "attention": attention.cases,
    "decode": attention.decode_cases,
    "prompts": attention.prompt_cases,
    "batches": attention.batch_cases,
    "fp8": attention.fp8_cases,
    "window": attention.window_cases,
}


def run(
    settings: Settings, kernels: Iterable[str], progress: Callable[[str], object]
) -> dict[str, Any]:
    """Return the report, ready for JSON. Raises `WrongResult` instead of timing a wrong kernel."""
    on_gpu = settings.device.type == "cuda"
    torch.manual_seed(0)
    cases, summary = [], {}
    for kernel in kernels:
        progress(kernel)
        measured = [measure(case, settings) for case in KERNELS[kernel](settings)]
        cases += measured
        summary[kernel] = _summarise(measured)
    return {
        "device": torch.cuda.get_device_name(settings.device) if on_gpu else "cpu",
        "torch": torch.__version__,
        "cases": cases,
        "summary": summary,
    }


def _summarise(cases: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    ratios: dict[str, list[float]] = {}
    for case in cases:
        for name, result in case["results"].items():
            ratios.setdefault(name, []).append(result["ratio"])
    return {
        name: {"geometric_mean": statistics.geometric_mean(values), "lowest": min(values)}
        for name, values in ratios.items()
        if name != OURS
    }
