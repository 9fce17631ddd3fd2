"""An end's links: who may open one, and whether each is still alive."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kvxfer.control.auth import Key
from kvxfer.control.connection import Connection, Handler
from kvxfer.control.dialer import Dialer
from kvxfer.control.listener import Listener
from kvxfer.control.reactor import Reactor
from kvxfer.errors import TransferError
from kvxfer.protocol import wire
from kvxfer.protocol.wire import Message
from kvxfer.util.limits import MAX_PEERS


class ConnectionManager:
    """Used under the reactor's lock, but for `listen`."""

    def __init__(
        self, reactor: Reactor, keys: Sequence[Key], peer_timeout: float, about: Message
    ) -> None:
        """`about` is what our hello says besides the protocol's own fields."""
        self._reactor = reactor
        self._keys = keys
        self._peer_timeout = peer_timeout
        self._hello = {"version": wire.VERSION, "oldest": wire.OLDEST_VERSION, **about}
        self._listener: Listener | None = None
        self._refusal: TransferError | None = None
        self.links: dict[Connection, Dialer | None] = {}

    def listen(
        self,
        host: str,
        port: int,
        handler_for: Callable[[Connection, Message], Handler],
        on_refusal: Callable[[str, TransferError], None],
    ) -> int:
        """Return the port, or raise SetupError."""

        def admit(link_id: bytes, address: str, hello: Message) -> Connection:
            link = self._new_link(link_id, address)
            link.handler = handler_for(link, hello)
            link.handler.greeted(hello)
            self.links[link] = None
            return link

        def bind() -> None:
            try:
                self._listener = Listener(
                    self._reactor, host, port, self._keys, self._hello.copy, admit, on_refusal
                )
                bound.set_result(self._listener.port_number)
            except Exception as error:
                bound.set_exception(error)

        bound: Future[int] = Future()
        self._reactor.soon(bind)
        return bound.result()

    def dial(self, address: str) -> Connection:
        """Start a link; the caller sets its handler at once. Raises TransferError at the limit."""
        link = self._new_link(os.urandom(16), address)
        self.links[link] = dialer = Dialer(self._reactor, link, self._keys, self._hello.copy)
        self._reactor.soon(dialer.start)
        return link

    def tick(self, now: float) -> None:
        for link in list(self.links):
            if link.is_open:
                link.beat(now, self._peer_timeout)
            if not link.error:
                link.handler.tick(now)

    def hang_up(self, error: TransferError) -> None:
        """End every link, and open no more."""
        self._refusal = error
        for link in list(self.links):
            link.close(error)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _new_link(self, link_id: bytes, address: str) -> Connection:
        if self._refusal:
            raise TransferError(self._refusal.reason, self._refusal.message)
        if len(self.links) >= MAX_PEERS:
            raise TransferError("limit", f"an end has at most {MAX_PEERS} peers")
        return Connection(self._reactor, link_id, address, self._forget)

    def _forget(self, link: Connection) -> None:
        if dialer := self.links.pop(link):
            dialer.close()
        elif self._listener:
            self._listener.forget(link)
