"""A Sender and a Receiver with what only the connector needs of them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from kvxfer.api.receiver import Receiver
from kvxfer.api.sender import Sender
from kvxfer.endpoint.transfer import Transfer
from kvxfer.errors import TransferError
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.protocol.contents import ContentTag
from kvxfer.protocol.receiving import Receive

T = TypeVar("T")


def content_tag(key: TransferKey, layout: Layout, adapters: Callable[[Any], str]) -> ContentTag:
    """A key's contents, with those that only a worker knows."""
    adapter = "none" if key.adapter is None else adapters(key.adapter)
    known = {"layers": {"name": layout.names_digest}, "adapter": {"content": adapter}}
    return ContentTag(key.tag, {**key.contents, **known})


class PrefillEnd(Sender):
    _by_content = True

    def keep(self, id: str, seconds: float) -> None:
        """Keep a send alive, and also the receivers that wait for one which has not begun."""
        with self._reactor:
            self._life.keep(id, seconds)

    def claimed(self, transfer: Transfer) -> bool:
        """Whether a decode wants it, or may: an older one asks only once it has the blocks."""
        with self._reactor:
            send = self._attempt_of(transfer)
            older = any(peer.layout and not peer.layout.by_content for peer in self._home.peers)
            return bool(send and (send.legs or older))

    def failure(self, id: str) -> TransferError | None:
        with self._reactor:
            return self._life.failure(id)

    def evict(self, transfer: Transfer) -> None:
        self._cancel(transfer, TransferError("limit", "prefill could hold the cache no longer"))


class DecodeEnd(Receiver):
    _by_content = True

    def __init__(self, *args: Any, **options: Any) -> None:
        self.exact_windows: set[str] = set()
        """Ids whose windows came without the rows before them. The caller removes each."""
        super().__init__(*args, **options)

    def claim(self, id: str, sources: Sequence[str], seconds: float) -> None:
        """Ask for an id before `expect`. Each call keeps the senders' blocks for `seconds`."""
        with self._reactor, suppress(TransferError):  # closed, or full; `expect` will say so
            self._life.claim(id, seconds, self._dial(list(sources), seconds))

    def postpone(self, transfer: Transfer) -> bool:
        """End a transfer that nobody has offered yet, and leave its id claimed."""
        with self._reactor:
            receive = self._attempt_of(transfer)
            return bool(receive and self._life.postpone(receive))

    def unoffered(self, id: str) -> bool:
        """Whether a claim stands, and no sender has begun on it."""
        with self._reactor:
            receive = self._life.live.get(id)
            return bool(receive and not receive.offered)

    def failure(self, id: str) -> TransferError | None:
        with self._reactor:
            return self._life.failure(id)

    def used(self, id: str) -> bool:
        with self._reactor:
            try:
                self._life.check_id(id)
            except ValueError:
                return True
            return False

    def _ended(self, attempt: Receive) -> None:
        routes = (peer.layout for peer in attempt.legs if peer.layout)
        overlaps = (overlap for layout in routes for overlap in layout.overlaps)
        if not attempt.error and any(s.dst.window and not s.whole_blocks for s in overlaps):
            self.exact_windows.add(attempt.id)
        super()._ended(attempt)


class Renewals(Generic[T]):
    """Leases by name. Each falls due several times within `timeout`, and not all in one step."""

    def __init__(self, timeout: float) -> None:
        self._interval = min(timeout / 4, 1.0)
        self._leases: dict[str, tuple[float, T]] = {}

    def add(self, name: str, lease: T) -> None:
        self.remove(name)
        self._leases[name] = time.monotonic() + self._interval, lease

    def remove(self, name: str) -> None:
        self._leases.pop(name, None)

    def due(self) -> Iterator[T]:
        now = time.monotonic()
        while self._leases:
            name, (at, lease) = next(iter(self._leases.items()))
            if at > now:
                return
            self.add(name, lease)
            yield lease
