"""The metrics that every transfer changes.

prometheus_client's own would take longer to update than the rest of a transfer's ending.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from kvxfer.errors import REASONS
from kvxfer.protocol.common import Attempt

_BUCKETS = (0.00025, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_BOUNDS = [*map(floatToGoString, _BUCKETS), "+Inf"]
_HISTOGRAMS = {
    "transfer": "From send or expect to a transfer's success.",
    "grant_wait": "From send or expect until data could flow.",
    "wire": "Time in which some of a transfer's bytes were moving.",
}


class TransferStats:
    """The transfers of one direction, from any number of ends."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.in_flight = 0
        self.outcomes = dict.fromkeys(("ok", *REASONS), 0)
        self.counts = [[0] * len(_BOUNDS) for _ in _HISTOGRAMS]
        self.sums = [0.0] * len(_HISTOGRAMS)

    def began(self) -> None:
        with self.lock:
            self.in_flight += 1

    def ended(self, attempt: Attempt, seconds: float) -> None:
        with self.lock:
            self.in_flight -= 1
            self.outcomes[attempt.error.reason if attempt.error else "ok"] += 1
            if attempt.error:
                return
            self._observe(0, seconds)
            if attempt.waited is not None:
                self._observe(1, attempt.waited)
                self._observe(2, attempt.wire_seconds)

    def _observe(self, histogram: int, seconds: float) -> None:
        self.counts[histogram][bisect_left(_BUCKETS, seconds)] += 1
        self.sums[histogram] += seconds


def families(tallies: dict[str, TransferStats]) -> Iterator[Metric]:
    """Return the metrics of the tallies, which are given by direction."""
    labels = ["direction"]
    ended = CounterMetricFamily("kvxfer_transfers", "Transfers ended.", labels=[*labels, "outcome"])
    flying = GaugeMetricFamily("kvxfer_transfers_in_flight", "Transfers not ended.", labels=labels)
    histograms = [
        HistogramMetricFamily(f"kvxfer_{name}_seconds", text, labels=labels)
        for name, text in _HISTOGRAMS.items()
    ]
    for direction, tally in tallies.items():
        with tally.lock:
            flying.add_metric([direction], tally.in_flight)
            for outcome, count in tally.outcomes.items():
                ended.add_metric([direction, outcome], count)
            for family, counts, total in zip(histograms, tally.counts, tally.sums, strict=True):
                buckets = list(zip(_BOUNDS, accumulate(counts), strict=True))
                family.add_metric([direction], buckets, total)
    return iter((ended, flying, *histograms))
