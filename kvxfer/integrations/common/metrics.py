"""Carries kvxfer's metrics from an engine's workers to the process that serves /metrics.

Workers report changes as plain data, which are applied to metrics of the engine's own classes.
Unlike a collector of ours, those also work in prometheus_client's multiprocess mode.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry

from kvxfer.metrics import Metrics

Change = list[Any]
"""A metric's name, type, help text and labels, and then its change or a gauge's value."""


class Reporter:
    """A worker's registry, and what has changed in it."""

    def __init__(self, worker: int | str) -> None:
        self.registry = CollectorRegistry()
        Metrics.of(self.registry, private=True)
        self._worker = str(worker)
        self._reported: dict[tuple[Any, ...], float] = {}

    def changes(self) -> list[Change]:
        changes: list[Change] = []
        for family in self.registry.collect():
            buckets: dict[tuple[Any, ...], list[list[float]]] = {}
            for sample in family.samples:
                if sample.name.endswith("_created"):
                    continue
                key = (sample.name, *sample.labels.items())
                before, self._reported[key] = self._reported.get(key), sample.value
                change = sample.value - (before or 0)
                labels = {**sample.labels, "worker": self._worker}
                about = [family.documentation, labels]
                if family.type == "histogram":
                    bound = float(labels.pop("le", "nan"))
                    series = buckets.setdefault(tuple(labels.items()), [])
                    if sample.name.endswith("_bucket"):
                        series.append([bound, change])
                    elif sample.name.endswith("_sum") and series[-1][1]:
                        changes.append([family.name, "histogram", *about, [series, change]])
                elif before is None or change:
                    if family.type == "counter":
                        changes.append([family.name, "counter", *about, max(change, 0)])
                    else:
                        changes.append([sample.name, "gauge", *about, sample.value])
        return changes


class Mirror:
    """The server's copy. `classes` has the class for "counter", "gauge" and "histogram"."""

    def __init__(self, classes: Mapping[str, Any]) -> None:
        self._classes = classes
        self._metrics: dict[str, Any] = {}

    def apply(self, changes: Sequence[Change], engine_labels: Mapping[str, object]) -> None:
        for name, kind, documentation, own_labels, value in changes:
            labels = {**engine_labels, **own_labels}
            if name not in self._metrics:
                extra: dict[str, Any] = {}
                if kind == "histogram":
                    extra["buckets"] = [bound for bound, _ in value[0] if bound < math.inf]
                elif kind == "gauge":
                    extra["multiprocess_mode"] = "mostrecent"
                self._metrics[name] = self._classes[kind](
                    name=name, documentation=documentation, labelnames=list(labels), **extra
                )
            metric = self._metrics[name].labels(**labels)
            if kind == "counter":
                metric.inc(value)
            elif kind == "gauge":
                metric.set(value)
            else:
                for observation in _observations(*value):
                    metric.observe(observation)


def _observations(buckets: Sequence[Sequence[float]], total: float) -> list[float]:
    """Return values that add to a histogram exactly these cumulative counts, and this sum."""
    ranges = [
        (math.nextafter(low, math.inf), min(high, total))
        for (low, below), (high, count) in pairwise([(0.0, 0.0), *buckets])
        for _ in range(int(count - below))
    ]
    room = sum(high - low for low, high in ranges)
    share = (total - sum(low for low, _ in ranges)) / room if room > 0 else 0
    return [max(low, min(high, low + share * (high - low))) for low, high in ranges]
