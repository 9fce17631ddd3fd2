"""The transfers that have ended, until `finished` returns them."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable

from kvxfer.endpoint.transfer import Transfer
from kvxfer.util import limits
from kvxfer.util.latch import Latch


class Finished:
    """Bounded in number and in bytes, as a program may never fetch them.

    A transfer is known by its completion. `add` needs the endpoint's lock, and the rest do not.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Latch, Transfer | Callable[[], Transfer | None]] = OrderedDict()
        self._payloads: deque[tuple[Latch, int]] = deque()  # the latest, fetched or not
        self._payload_bytes = 0

    def add(self, completion: Latch, transfer: Transfer) -> None:
        """Before the completion is set, so that it is here by the time that `wait` returns."""
        self._kept[completion] = transfer
        if len(self._kept) > limits.REMEMBERED:
            self._kept.popitem(last=False)
        if transfer.payload:
            self._payloads.append((completion, len(transfer.payload)))
            self._payload_bytes += len(transfer.payload)
            self._shed()

    def discard(self, completion: Latch) -> None:
        self._kept.pop(completion, None)

    def take(self) -> list[Transfer]:
        """If it is interrupted, they stay for the next call."""
        if not self._kept:
            return []
        taken = {}
        try:
            for completion in list(self._kept):
                if completion.is_set and (kept := self._kept.get(completion)):
                    taken[completion] = kept
                    if not self._kept.pop(completion, None):  # another thread took it
                        del taken[completion]
            return [t for k in taken.values() if (t := k if isinstance(k, Transfer) else k())]
        except BaseException:
            self._kept.update(taken)
            raise

    def _shed(self) -> None:
        """Keep those with the oldest payloads only for as long as the program does."""
        payloads = self._payloads
        while self._payload_bytes > limits.KEPT_PAYLOAD_BYTES or len(payloads) > limits.REMEMBERED:
            completion, size = payloads.popleft()
            self._payload_bytes -= size
            if isinstance(kept := self._kept.pop(completion, None), Transfer):
                self._kept[completion] = weakref.ref(kept)
                self._kept.move_to_end(completion, last=False)
