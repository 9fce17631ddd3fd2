"""The local endpoint that sends and receives on one pool."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvxfer.cache.kvcache import KVCache
from kvxfer.endpoint.interface import Endpoint
from kvxfer.endpoint.local import Options
from kvxfer.endpoint.receiving import ReceivingEndpoint
from kvxfer.endpoint.sending import SendingEndpoint
from kvxfer.endpoint.transfer import Transfer


def keep_apart(sending: Endpoint, receiving: Endpoint) -> None:
    """Before their first transfers: let neither take a block that the other is using."""
    sending._handles.reservations.oppose(receiving._handles.reservations)  # noqa: SLF001


class DuplexEndpoint(SendingEndpoint):
    """It listens as a sender. Connections are one-way, so a receiver of its own dials the others.

    That also keeps the two registrations with a NIC apart, of which only one may be written.
    """

    def __init__(self, cache: KVCache, options: Options) -> None:
        self.receiving = ReceivingEndpoint(cache, replace(options, listen=None))
        try:
            super().__init__(cache, options)
        except BaseException:
            self.receiving.close()
            raise
        keep_apart(self, self.receiving)

    def reject(self, id: str, why: str, source: Sequence[str] = ()) -> None:
        if source:
            self.receiving.reject(id, why, source)
        else:
            super().reject(id, why)

    def finished(self) -> list[Transfer]:
        return super().finished() + self.receiving.finished()

    def connect(self, address: str, timeout: float) -> dict[str, Any]:
        return self.receiving.connect(address, timeout)

    def status(self) -> dict[str, Any]:
        status, other = super().status(), self.receiving.status()
        return status | {
            key: status[key] + other[key] for key in ("problems", "peers", "transfers")
        }

    @property
    def healthy(self) -> bool:
        return super().healthy and self.receiving.healthy

    @property
    def draining(self) -> bool:
        return super().draining or self.receiving.draining

    def drain(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        self.receiving.drain(0)
        sent = super().drain(timeout)
        return self.receiving.drain(max(deadline - time.monotonic(), 0)) and sent

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.receiving.close()

    def dropped(self) -> None:
        super().dropped()
        self.receiving.dropped()
