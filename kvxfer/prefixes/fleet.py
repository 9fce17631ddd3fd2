"""An engine's links: one to each other engine, over which both tell what they hold."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec import structs

from kvxfer.control.address import is_loopback, parse_address
from kvxfer.control.auth import Key
from kvxfer.control.connection import HEARTBEAT_SECONDS, Connection
from kvxfer.control.manager import ConnectionManager
from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.arguments import read_addresses
from kvxfer.errors import TransferError, printable
from kvxfer.metrics import Metrics
from kvxfer.native import _core
from kvxfer.prefixes import messages
from kvxfer.prefixes.dialing import Dialing
from kvxfer.prefixes.link import Link
from kvxfer.prefixes.names import KEY_BYTES
from kvxfer.protocol.contents import Contents, identity, mismatch
from kvxfer.protocol.messages import PREFIXES, own_hello
from kvxfer.util.limits import MAX_PREFIXES
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_GAP_SECONDS_PER_PEER = 0.0005
"""Between two announcements. So an engine gets at most 2,000 a second, in any fleet."""
_WITHDRAWAL_SECONDS = 0.05  # a full cache evicts in every step


@dataclass(frozen=True)
class Place:
    """Who an engine is, and whom it talks to."""

    workers: list[str]
    block_size: int
    peers: Sequence[str]
    keys: Sequence[Key]
    may_dial: Callable[[str], bool]
    peer_timeout: float


class Fleet:
    """Used under the lock of `reactor`, but for `listen` and `close`.

    on_call: gets a peer's requests and answers.
    on_change: hears that a peer has come or gone.
    """

    def __init__(
        self,
        place: Place,
        metrics: Metrics,
        on_call: Callable[[Link, int, messages.Request | messages.Answer], None],
        on_change: Callable[[], object],
    ) -> None:
        self._place, self._metrics = place, metrics
        self._on_call, self._on_change = on_call, on_change
        self._about = messages.Describe(os.urandom(16), place.block_size, place.workers)
        self._wanted: Contents | None = None
        self.links: dict[bytes, Link] = {}
        """By the engines' ids."""
        self._keys = _core.KeySet(MAX_PREFIXES)
        self._changes: dict[bytes, bool] = {}  # whether each is held now
        self._announced_at = 0.0
        self._announce_at: float | None = None
        self._closed = self._ending = False
        self.reactor = Reactor(self._crashed)
        hello = own_hello(PREFIXES)
        try:
            self._manager = ConnectionManager(self.reactor, place.keys, place.peer_timeout, hello)
        except BaseException:
            self.reactor.stop(lambda: None)
            raise
        self._dialing = Dialing(place.peers, place.may_dial, self._dial, self)

    def __contains__(self, engine: object) -> bool:
        return engine in self.links or engine == self._about.engine

    def listen(self, host: str, port: int) -> int:
        """Begin to accept links and to dial. Return the port, or raise SetupError."""
        port = self._manager.listen(host, port, lambda new, _: Link(new, self), self._refused)
        self.reactor.soon(self._tick)
        return port

    def close(self) -> None:
        def end() -> None:
            if not self._ending:
                self._ending = True
                self._stop()
                self.reactor.stop(self._manager.close)

        if not self.reactor.inherited:
            self.reactor.soon(end)
            self.reactor.join()

    def learn(self, address: str) -> None:
        def learn() -> None:
            if not self._closed:
                self._dialing.learn(address, time.monotonic())

        self.reactor.soon(learn)

    def set_model(self, offered: Contents, wanted: Contents) -> None:
        """From now on, pass over the peers whose model does not match `wanted`."""
        if (offered, wanted) == (self._about.model, self._wanted):
            return
        self._about, self._wanted = structs.replace(self._about, model=offered), wanted
        for connection in self._manager.connections:
            if connection.is_open:
                assert isinstance(connection.handler, Link)
                connection.handler.send(self._about)
        for link in self.links.values():
            self._judge(link)

    def change(self, names: Iterable[bytes], held: bool) -> None:
        if not (changes := dict.fromkeys([name[:KEY_BYTES] for name in names], held)):
            return
        keys = b"".join(changes)
        self._keys.update(*((keys, b"") if held else (b"", keys)))
        if self._closed or not self.links:
            self._changes.clear()  # a new link gets all the keys, and these would be outdated
            return
        self._changes |= changes
        now = time.monotonic()
        due = self._announced_at + _GAP_SECONDS_PER_PEER * len(self.links)
        due = due if held else max(due, now + _WITHDRAWAL_SECONDS)
        if due <= now:
            self._announce()
        elif self._announce_at is None or due < self._announce_at:
            self._announce_at, later = due, self.reactor.loop.call_later
            self.reactor.soon(later, due - now, self.reactor.guarded, self._announce_due, due)

    def _announce_due(self, due: float) -> None:
        if self._announce_at == due:
            self._announce()

    def _announce(self) -> None:
        changes, self._changes, self._announce_at = self._changes.items(), {}, None
        added = b"".join([key for key, held in changes if held])
        keys = messages.Keys(added, b"".join([key for key, held in changes if not held]))
        if added:  # a withdrawal holds up no offer
            self._announced_at = time.monotonic()
        for link in self.links.values():
            link.send(keys)

    # On the control thread.

    def opened(self, link: Link) -> None:
        link.send(self._about)

    def received(self, link: Link, number: int, body: messages.AnyBody) -> None:
        if isinstance(body, messages.Describe):
            self._described(link, body)
        elif isinstance(body, messages.Request | messages.Answer):
            self._on_call(link, number, body)

    def lost(self, link: Link, error: TransferError) -> None:
        if link.engine and self.links.get(link.engine) is link:
            del self.links[link.engine]
            self._metrics.prefixes.peers.dec()
            self._on_change()
            level = logging.DEBUG if error.reason == "closed" else logging.INFO
            log.log(level, "%s shares prefixes no more: %s", link.connection.address, error)

    def _described(self, link: Link, about: messages.Describe) -> None:
        read_addresses("workers", about.workers)
        first, link.engine, link.about = not link.engine, link.engine or about.engine, about
        if first and not self._adopt(link, about.engine):
            return
        self._judge(link)

    def _adopt(self, link: Link, engine: bytes) -> bool:
        """Two engines may dial each other, or one itself. Both keep the link with the lower id."""
        needless, rival = (
            TransferError("closed", "the two are linked already"),
            self.links.get(engine),
        )
        if engine == self._about.engine or (rival and rival.connection.id < link.connection.id):
            link.connection.close(needless)
            return False
        if rival:
            rival.connection.close(needless)
        self.links[engine] = link
        link.send(messages.Keys(self._keys.keys()))
        self._metrics.prefixes.peers.inc()
        self._on_change()
        return True

    def _judge(self, link: Link) -> None:
        why, address = self._objection(link), link.connection.address
        link.usable = why is None
        if why:
            log.warning("no prefix is fetched from %s: %s", address, why, extra={"peer": address})

    def _objection(self, link: Link) -> str | None:
        """An empty one is not worth a word."""
        connection, model = link.connection, link.about.model
        is_here = is_loopback(connection.dialed_host or connection.address.rpartition("/")[0])
        for host in {parse_address(worker)[0] for worker in link.about.workers}:
            if is_loopback(host) and not is_here:
                return "its workers listen only on their own host's loopback"
            if not self._place.may_dial(host):
                return f"its workers' host {printable(host)} may not be dialed"
        if self._wanted is None:
            return None
        if model is None:  # as yet
            return ""
        theirs, ours = identity(0, None, model), identity(0, None, self._wanted)
        return (
            mismatch("its cache", theirs, ours).message if _core.difference(theirs, ours) else None
        )

    def _dial(self, address: str) -> Link:
        connection: Connection = self._manager.dial(address)
        connection.handler = link = Link(connection, self)
        return link

    def _refused(self, address: str, error: TransferError) -> None:
        self._metrics.refused.labels(error.reason).inc()
        if not self._closed:
            log.warning("refused %s: %s", address, error, extra={"peer": address})

    def _tick(self) -> None:
        if not self._closed:
            self.reactor.loop.call_later(HEARTBEAT_SECONDS, self.reactor.guarded, self._tick)
            self._manager.tick(now := time.monotonic())
            self._dialing.tick(now)

    def _crashed(self, cause: BaseException) -> None:
        log.error("sharing prefixes has failed, and stops", exc_info=cause)
        if not self._closed:
            self.reactor.soon(self._stop)

    def _stop(self) -> None:
        self._closed = True
        self._dialing.close()
        self._manager.close_all(TransferError("closed", "it has stopped sharing prefixes"))
