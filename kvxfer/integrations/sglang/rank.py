"""What a scheduler's side of the back end has, at prefill and at decode alike."""

import threading
import time
from abc import ABC, abstractmethod
from array import array
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from prometheus_client import Counter, Gauge, Histogram
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_observability, get_schedule

from kvxfer.endpoint.local import LocalEndpoint, Options
from kvxfer.errors import TransferError
from kvxfer.integrations.common.metrics import Mirror, Reporter
from kvxfer.integrations.common.renewals import Renewals
from kvxfer.integrations.sglang import ranks
from kvxfer.integrations.sglang.advice import with_advice
from kvxfer.integrations.sglang.first_token import Rows
from kvxfer.integrations.sglang.layout import Layout
from kvxfer.integrations.sglang.model import Model
from kvxfer.integrations.sglang.prompts import Prompts
from kvxfer.integrations.sglang.settings import Settings
from kvxfer.protocol.contents import Contents
from kvxfer.util.limits import MAX_PRIORITY

ABORTED = "the request was aborted"
ELSEWHERE = "another rank has failed"
TAG = b"sglang"  # contents are compared instead
_METRICS_SECONDS = 0.5


class Room(Protocol):
    """A request on its way. SGLang knows it by a number that the router has given both servers."""

    def renew(self) -> None: ...
    def weights_changed(self) -> None: ...


E = TypeVar("E", bound=LocalEndpoint[Any])


def transfer_ids(room: int) -> tuple[str, str]:
    """The second is for a new attempt, if prefill cancels the first.

    A decode that waits for pages also claims the second, which tells prefill that it lives.
    """
    return f"{room}/1", f"{room}/2"


def failure(room: int, error: TransferError | None) -> Exception:
    """What `failure_exception` raises."""
    elsewhere = error is None or error.message == ELSEWHERE
    exception: Exception = KVTransferError(
        room, with_advice(error) if error else ELSEWHERE, elsewhere
    )
    return exception


class Rank(ABC, Generic[E]):
    """All of a server's ranks must make theirs together. `args` is SGLang's KVArgs."""

    endpoint: E

    def __init__(self, queue: Any, args: Any, settings: Settings) -> None:
        self.settings, self.scheduler = settings, queue.scheduler
        self.layout, self.rows = Layout(queue, args), Rows(args)
        self.model = Model(self.scheduler, self._weights_changed)
        self.rooms: dict[int, Room] = {}
        self._prompts = Prompts(self.scheduler)
        self._renewals = Renewals[Room](settings.timeout)
        self._reporter = Reporter(ranks.index())
        if get_observability().enable_metrics:
            threading.Thread(target=self._export, name="kvxfer-metrics", daemon=True).start()

    @abstractmethod
    def open(self) -> None:
        """Start, or start again after `close`."""

    def close(self) -> None:
        self.endpoint.close()

    def add(self, number: int, room: Room) -> TransferError | None:
        """Return why a room cannot be used, if it cannot."""
        if number in self.rooms or self.endpoint.used(transfer_ids(number)[0]):
            return TransferError("duplicate", f"the bootstrap_room {number} was used before")
        self.rooms[number] = room
        self._renewals.add(str(number), room)
        return None

    def remove(self, number: int, room: Room) -> bool:
        """Returns whether the number was still this room's."""
        if self.rooms.get(number) is not room:
            return False
        del self.rooms[number]
        self._renewals.remove(str(number))
        return True

    def renew(self) -> None:
        """Call it often. It costs little while no lease is due."""
        for room in self._renewals.due():
            room.renew()

    def describe(self, req: Any, tokens: "array[int]") -> Contents:
        """A request's contents, but for the model's, which may change while it waits."""
        formats = {"cache format": self.layout.contents, "first token": self.rows.contents}
        return {**formats, **self._prompts.describe(req, tokens)}

    def priority(self, req: Any) -> int:
        schedule = get_schedule()
        if not schedule.enable_priority_scheduling or req.priority is None:
            return 0
        sign = -1 if schedule.schedule_low_priority_values_first else 1
        return int(max(-MAX_PRIORITY, min(sign * req.priority, MAX_PRIORITY)))

    def _options(self, **network: Any) -> Options:
        common = self.settings.options_with(replace(self.settings.network, **network))
        registry = self._reporter.registry
        return Options(registry=registry, by_content=True, keep_finished=False, **common)

    def _weights_changed(self) -> None:
        for room in list(self.rooms.values()):
            room.weights_changed()

    def _export(self) -> None:
        """SGLang's /metrics shows what its processes have written to files."""
        kinds = (Counter, Gauge, Histogram)
        mirror = Mirror({kind.__name__.lower(): partial(kind, registry=None) for kind in kinds})
        while True:
            mirror.apply(self._reporter.changes(), {})
            time.sleep(_METRICS_SECONDS)
