"""Which engines one dials: those that it was given, and those that it has learnt of."""

import asyncio
import logging
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from kvxfer.control.address import format_address, is_ip, parse_address, resolve_all
from kvxfer.errors import SetupError, TransferError
from kvxfer.prefixes.link import Link
from kvxfer.util.limits import MAX_PEERS
from kvxfer.util.logs import Shielded
from kvxfer.util.threads import in_thread

log = Shielded(logging.getLogger("kvxfer"))
RESOLVE_SECONDS = 2.0
_REDIAL_SECONDS, _REFUSED_SECONDS = 0.5, 10.0
_LEARNT_SECONDS = 30.0


@dataclass
class _Target:
    until: float = 0.0
    """If it is not listed, it is dialed until then."""
    link: Link | None = None
    due: float = 0.0
    refusal: str = ""


class Dialing:
    """Used under the lock, on the control thread.

    linked: the ids of the engines that need no further link, our own included.
    """

    def __init__(
        self,
        peers: Sequence[str],
        may_dial: Callable[[str], bool],
        dial: Callable[[str], Link],
        linked: Container[bytes],
    ) -> None:
        self._may_dial, self._dial, self._linked = may_dial, dial, linked
        self._listed = {peer: [peer] if is_ip(parse_address(peer)[0]) else [] for peer in peers}
        """The addresses that each of `peers` stands for."""
        self._names = [peer for peer, found in self._listed.items() if not found]
        self._resolving: dict[str, asyncio.Future[list[str] | str]] = {}
        self._resolve_at = -math.inf
        self._targets: dict[str, _Target] = {}
        self._logged: dict[str, str] = {}

    def learn(self, address: str, now: float) -> None:
        if address in self._targets or len(self._targets) < MAX_PEERS:
            target = self._targets.setdefault(address, _Target())
            target.until = now + _LEARNT_SECONDS
            self._tend(address, target, now)

    def tick(self, now: float) -> None:
        self._resolve(now)
        listed = {address for found in self._listed.values() for address in found}
        for address in listed - self._targets.keys():
            self._targets[address] = _Target()
        for address, target in list(self._targets.items()):
            if address in listed or now < target.until:
                self._tend(address, target, now)
            elif not (target.link and target.link.connection.is_open):
                del self._targets[address]
                if target.link:
                    target.link.connection.close(TransferError("closed", "it is wanted no more"))

    def close(self) -> None:
        for future in self._resolving.values():
            future.cancel()

    def _tend(self, address: str, target: _Target, now: float) -> None:
        if link := target.link:
            if not (error := link.connection.error) or link.engine in self._linked:
                return
            target.link = None
            target.due = now + (_REDIAL_SECONDS if error.retryable else _REFUSED_SECONDS)
            if not error.retryable and target.refusal != error.reason:
                log.warning("cannot share prefixes with %s: %s", address, error)
                target.refusal = error.reason
        elif now >= target.due:
            try:
                target.link = self._dial(address)
            except TransferError:  # there are too many peers
                target.due = now + _REFUSED_SECONDS

    def _resolve(self, now: float) -> None:
        for peer in [peer for peer, future in self._resolving.items() if future.done()]:
            self._resolved(peer, self._resolving.pop(peer).result())
        if now < self._resolve_at:
            return
        self._resolve_at = now + RESOLVE_SECONDS
        for peer in self._names:
            if peer not in self._resolving:
                try:
                    self._resolving[peer] = _start_resolving(parse_address(peer)[0])
                except RuntimeError as error:  # no thread can be started
                    self._resolved(peer, str(error))

    def _resolved(self, peer: str, found: list[str] | str) -> None:
        """After a failure, a name keeps the addresses that it had."""
        host, port = parse_address(peer)
        trouble = found if isinstance(found, str) else ""
        if not isinstance(found, str):
            allowed = [ip for ip in found if self._may_dial(host) or self._may_dial(ip)]
            self._listed[peer] = [format_address(ip, port) for ip in allowed]
            if allowed != found:
                trouble = "it has addresses that may not be dialed"
        if trouble not in ("", self._logged.get(peer)):
            log.warning("cannot share prefixes with all of %s: %s", peer, trouble)
        self._logged[peer] = trouble


def _start_resolving(host: str) -> asyncio.Future[list[str] | str]:
    def resolve() -> list[str] | str:
        try:
            return resolve_all(host)
        except SetupError as error:
            return str(error)

    return in_thread(resolve)
