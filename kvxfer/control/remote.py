"""Calls to a listening endpoint, over its own authenticated port. The daemons use them."""

import time
from collections.abc import Callable
from copy import copy
from typing import Any, Self

import msgspec

from kvxfer.control import auth
from kvxfer.control.address import parse_address
from kvxfer.control.connection import HEARTBEAT_SECONDS, Connection, Handler
from kvxfer.control.manager import ConnectionManager
from kvxfer.control.reactor import Reactor
from kvxfer.control.rpc import Call, Request, RpcClient, RpcServer
from kvxfer.errors import TransferError
from kvxfer.protocol import messages
from kvxfer.protocol.peer import read_pool
from kvxfer.settings import Network

CALLER = "caller"
"""The role in a client's hello."""


class Status(Request):
    """Ask a daemon for its status."""


class RemoteClient(Handler):
    """The listening side of a `RemoteEndpoint`'s connection. `server()` may be None.

    The server's handlers run outside the lock.
    """

    def __init__(
        self, reactor: Reactor, connection: Connection, server: Callable[[], RpcServer | None]
    ) -> None:
        self._reactor, self._connection, self._server = reactor, connection, server

    def received(self, message: messages.Message) -> None:
        if not isinstance(message, messages.Call) or message.body is None:
            return
        if server := self._server():
            self._reactor.loop.call_soon(self._dispatch, server, message.call, message.body)
        else:
            refusal = TransferError("rejected", "this endpoint is no daemon, and takes no calls")
            self._connection.close(refusal)

    def lost(self, error: TransferError) -> None:
        if server := self._server():
            self._reactor.loop.call_soon(server.leave, self._connection.address)

    def _dispatch(self, server: RpcServer, number: int, body: Any) -> None:
        op = body.get("op") if isinstance(body, dict) else None
        kinds: list[Any] = [*server.handlers]
        kind = next((each for each in kinds if each.__struct_config__.tag == op), None)

        def respond(result: Any, error: TransferError | None) -> None:
            with self._reactor:
                reply = (kind or Request).write_reply(result, error)
                self._connection.send(messages.Reply(number, reply))

        try:
            request = kind and msgspec.convert(body, kind)
        except ValueError as error:
            return respond(None, TransferError("protocol", f"a malformed call: {error}"))
        server.dispatch(Call(request, self._connection.address, respond))


class RemoteEndpoint(Handler):
    """A connection that carries calls and needs no cache. Failures are TransferErrors."""

    def __init__(
        self,
        address: str,
        secret: auth.Secret = None,
        timeout: float = 30,
        peer_timeout: float = Network.peer_timeout,
    ) -> None:
        parse_address(address)
        keys, hello = auth.load_keys(secret), messages.own_hello(CALLER)
        self._reactor = Reactor(lambda error: self.lost(TransferError("internal", repr(error))))
        self._rpc = RpcClient(self._reactor)
        self._manager = ConnectionManager(self._reactor, keys, peer_timeout, hello)
        self._closed, self._setback = False, ""

        def dial(number: int) -> None:  # the peer's hello is the reply
            self._connection, self._greeting = self._manager.dial(address), number
            self._connection.handler = self
            self._reactor.soon(self._beat)

        try:
            pool = self._rpc.call(dial, timeout, f"nobody answered at {address} in {timeout:g} s")
        except BaseException as error:
            self.close()
            if isinstance(error, TransferError) and error.reason == "expired":
                raise TransferError("expired", error.message + self._setback) from None
            raise
        self.spec, self.num_blocks = pool.spec, pool.num_blocks
        self.device = "cuda" if pool.on_gpu else "cpu"

    def call(self, request: Request, timeout: float = 30) -> Any:
        connection = self._connection

        def send(number: int) -> None:
            if connection.error:
                raise copy(connection.error)
            connection.send(messages.Call(number, request))

        body = self._rpc.call(send, timeout, f"{connection.address} did not reply in {timeout:g} s")
        return request.read_reply(body, connection.address)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._reactor.soon(self._manager.close_all, TransferError("closed", "the caller left"))
            self._reactor.stop(self._manager.close)
        self._reactor.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def held_up(self, why: str) -> None:
        self._setback = f" ({why})"

    def greeted(self, hello: messages.Hello) -> None:
        self._rpc.resolve(self._greeting, read_pool(hello))

    def received(self, message: messages.Message) -> None:
        if isinstance(message, messages.Reply):
            self._rpc.resolve(message.call, message.body)

    def lost(self, error: TransferError) -> None:
        self._rpc.fail_all(error)

    def _beat(self) -> None:
        self._manager.tick(time.monotonic())
        self._reactor.loop.call_later(HEARTBEAT_SECONDS, self._reactor.guarded, self._beat)
