"""A timeline of each layer's compute, wait and transfer, in the JSON that Perfetto opens."""

import bisect
import json
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

MAX_SPANS = 200_000  # a long run keeps its last ones
KINDS = ("compute", "wait", "transfer")


class Span(NamedTuple):
    """Times are `time.monotonic()`, which the processes of a host share."""

    process: str
    kind: str
    transfer: str
    layer: int
    start: float
    end: float


class Trace:
    def __init__(self, process: str) -> None:
        self._process = process
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)

    def add(self, kind: str, transfer: str, layer: int, start: float, end: float) -> None:
        self.spans.append(Span(self._process, kind, transfer, layer, start, end))


def write_trace(path: Path, spans: Iterable[Span]) -> None:
    spans = list(spans)
    spans += _waits(spans)
    pids = {name: n for n, name in enumerate(sorted({s.process for s in spans}, reverse=True), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        for name, pid in pids.items()
    ]
    # Spans on one track may not cross, so each kind gets as many tracks as it has spans at once.
    busy_until: dict[tuple[str, str], list[float]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        tracks = busy_until[span.process, span.kind]
        track = next((n for n, end in enumerate(tracks) if end <= span.start), len(tracks))
        pid = pids[span.process]
        place = {"pid": pid, "tid": (pid * 10 + KINDS.index(span.kind)) * 10_000 + track}
        if track == len(tracks):
            tracks.append(0)
            events.append({"ph": "M", "name": "thread_name", "args": {"name": span.kind}} | place)
        tracks[track] = span.end
        event = {
            "ph": "X",
            "name": f"layer {span.layer}",
            "cat": span.kind,
            "ts": span.start * 1e6,
            "dur": (span.end - span.start) * 1e6,
            "args": {"transfer": span.transfer, "layer": span.layer},
        }
        events.append(event | place)
    try:
        path.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise ValueError(f"cannot write --trace {path}: {error.strerror}") from None


def _waits(spans: list[Span]) -> list[Span]:
    """From the moment that a layer was ready until it began to move."""
    ready: dict[tuple[str, int], list[float]] = defaultdict(list)
    for span in spans:
        if span.kind == "compute":
            bisect.insort(ready[span.transfer, span.layer], span.end)
    waits = []
    for span in spans:
        times = ready[span.transfer, span.layer]
        if span.kind == "transfer" and (earlier := bisect.bisect(times, span.start)):
            waits.append(span._replace(kind="wait", start=times[earlier - 1], end=span.start))
    return waits
