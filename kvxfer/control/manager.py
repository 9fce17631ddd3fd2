"""An endpoint's connections: who may open one, and whether each is still alive."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from msgspec import structs

from kvxfer.control.auth import Key
from kvxfer.control.connection import Connection, Handler
from kvxfer.control.dialer import Dialer
from kvxfer.control.listener import Listener
from kvxfer.control.messenger import Messenger
from kvxfer.control.reactor import Reactor
from kvxfer.control.zmq_socket import start_threads
from kvxfer.errors import TransferError
from kvxfer.protocol.messages import Hello
from kvxfer.util.limits import MAX_PEERS


class ConnectionManager:
    """Used under the reactor's lock, but for `listen`."""

    def __init__(
        self, reactor: Reactor, keys: Sequence[Key], peer_timeout: float, hello: Hello
    ) -> None:
        self._reactor = reactor
        self._keys = keys
        self._peer_timeout = peer_timeout
        self._hello = hello
        self._listener: Listener | None = None
        self._refusal: TransferError | None = None
        self.connections: dict[Connection, Dialer | None] = {}
        start_threads(reactor.context)
        self.messenger = Messenger(reactor)

    def listen(
        self,
        host: str,
        port: int,
        handler_for: Callable[[Connection, Hello], Handler],
        on_refusal: Callable[[str, TransferError], None],
    ) -> int:
        """Return the port, or raise SetupError."""

        def admit(connection_id: bytes, address: str, hello: Hello) -> Connection:
            connection = self._new_connection(connection_id, address)
            connection.handler = handler_for(connection, hello)
            connection.handler.greeted(hello)
            self.connections[connection] = None
            return connection

        def bind() -> None:
            try:
                self._listener = Listener(
                    self.messenger, host, port, self._keys, self._introduce, admit, on_refusal
                )
                bound.set_result(self._listener.port_number)
            except Exception as error:
                bound.set_exception(error)

        bound: Future[int] = Future()
        self._reactor.soon(bind)
        return bound.result()

    def dial(self, address: str) -> Connection:
        """The caller sets the connection's handler at once. Raises TransferError at the limit."""
        connection = self._new_connection(os.urandom(16), address)
        self.connections[connection] = dialer = Dialer(
            self.messenger, connection, self._keys, self._peer_timeout, self._introduce
        )
        self._reactor.soon(dialer.start)
        return connection

    def tick(self, now: float) -> None:
        for connection in list(self.connections):
            connection.beat(now, self._peer_timeout)

    def close_all(self, error: TransferError) -> None:
        """End every connection, and open no more."""
        self._refusal = error
        for connection in list(self.connections):
            connection.close(error)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _introduce(self, connection: Connection) -> Hello:
        return structs.replace(self._hello, connection=connection.id)

    def _new_connection(self, connection_id: bytes, address: str) -> Connection:
        if self._refusal:
            raise TransferError(self._refusal.reason, self._refusal.message)
        if len(self.connections) >= MAX_PEERS:
            raise TransferError("limit", f"an endpoint has at most {MAX_PEERS} peers")
        return Connection(self.messenger, connection_id, address, self._forget)

    def _forget(self, connection: Connection) -> None:
        if dialer := self.connections.pop(connection):
            dialer.close()
