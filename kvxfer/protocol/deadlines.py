"""Finds the transfers whose deadlines have passed, without looking at the others."""

import heapq
import math

from kvxfer.protocol.state import Admission


class Deadlines:
    """Each transfer has an alarm, which is no later than its deadline.

    So a deadline may be put off without telling this. Its alarm is then set again when it goes off.
    """

    def __init__(self) -> None:
        # Most transfers end before the next tick, and so never enter the heap.
        self._new: dict[str, Admission] = {}
        self._alarms: dict[str, tuple[float, Admission]] = {}
        self._heap: list[tuple[float, str]] = []  # also has alarms that were removed or replaced

    def set(self, transfer: Admission, deadline: float) -> None:
        transfer.deadline, self._new[transfer.id] = deadline, transfer

    def remove(self, transfer_id: str) -> None:
        self._new.pop(transfer_id, None)
        self._alarms.pop(transfer_id, None)

    def passed(self, now: float) -> list[Admission]:
        """Each is returned again by every call, until its deadline moves or it is removed."""
        passed = []
        while self.next_alarm() <= now:
            _, transfer = self._alarms.pop(heapq.heappop(self._heap)[1])
            if transfer.deadline <= now:
                passed.append(transfer)
            else:
                self.set(transfer, transfer.deadline)
        self._new = {transfer.id: transfer for transfer in passed}
        return passed

    def next_alarm(self) -> float:
        alarms, heap = self._alarms, self._heap
        for id, transfer in self._new.items():
            if id not in alarms or transfer.deadline < alarms[id][0]:
                alarms[id] = transfer.deadline, transfer
                heapq.heappush(heap, (transfer.deadline, id))
        self._new.clear()
        if len(heap) > 2 * len(alarms):
            heap[:] = sorted((at, id) for id, (at, _) in alarms.items())
        while heap:
            at, id = heap[0]
            if id in alarms and alarms[id][0] == at:
                return at
            heapq.heappop(heap)
        return math.inf
