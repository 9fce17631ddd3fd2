"""Shows a workload's progress on stderr and its report on stdout, and sets the exit status."""

import json
import logging
import sys
import time
from typing import Any

import typer

from kvxfer.errors import printable
from kvxfer.workload.results import Report, RunStats

log = logging.getLogger(__name__)
_EVERY = 2.0  # seconds between lines of progress


class Progress:
    """Logs how far a long run is. It has no thread, which would disturb the timed part."""

    def __init__(self) -> None:
        self._shown: float | None = None

    def __call__(self, share: float, stats: RunStats) -> None:
        now = time.monotonic()
        self._shown = self._shown or now
        if share < 1 and now - self._shown >= _EVERY:
            self._shown = now
            timed = f"{stats.iterations} iterations at {stats.gb_per_s:.3g} GB/s"
            log.info("%.0f%% done: %s", share * 100, timed if stats.iterations else "warming up")


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
    else:
        for name, text in _rows(report):
            print(f"{name:16} {printable(text, 100_000)}")
    sys.stdout.flush()


def judge(report: Report, min_gb_per_s: float | None = None) -> None:
    """Exit with status 1 if data arrived wrong, which is logged already, or too slowly."""
    if report["verified"] is False:
        raise typer.Exit(1)
    if min_gb_per_s and report["gb_per_s"] < min_gb_per_s:
        log.error("%.3f GB/s is below --min-gb-per-s %g", report["gb_per_s"], min_gb_per_s)
        raise typer.Exit(1)


def _rows(report: Report) -> list[tuple[str, str]]:
    verdicts = {True: "yes, every byte", False: "NO", None: "nothing was checked"}
    latency = ", ".join(f"{name} {ms:.3f} ms" for name, ms in report["latency_ms"].items())
    rows = [
        ("Transport", report["transport"]),
        ("Chosen because", report.get("why")),
        ("Device", report["device"]),
        ("Configuration", _pairs(report["config"])),
        ("Decode", _pairs(report.get("decode", {}))),
        ("Workload", _pairs(report.get("workload", {}))),
        ("Pool size", f"{report['pool_blocks']:,} blocks, {_size(report['pool_bytes'])} a rank"),
        ("Bytes per block", f"{report['block_bytes']:,}, over all layers"),
        ("Iterations", f"{report['iterations']:,}"),
        ("Total time", f"{report['seconds']:.4f} s"),
        ("Total bytes", f"{report['bytes']:,} ({_size(report['bytes'])})"),
        ("Throughput", f"{report['gb_per_s']:.4g} GB/s, {report['gib_per_s']:.4g} GiB/s"),
        ("Latency", latency),
        ("Verified", verdicts[report["verified"]]),
    ]
    for prompt in report.get("prompts", ()):
        sent = f"{prompt['prompt_tokens']} tokens, {prompt['cached_tokens']} already at decode"
        rows.append(("Prompt", f"{sent}; done {prompt['after_compute_ms']:.1f} ms after compute"))
        rows.append(("Text", prompt["text"]))
    return [(name, text) for name, text in rows if text]


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
