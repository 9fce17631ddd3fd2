"""The dialing side of a connection: it tries until the peer is there, and then never reconnects."""

import asyncio
from collections.abc import Callable, Sequence

import zmq

from kvxfer.control.address import format_address, parse_address, resolve
from kvxfer.control.auth import Key
from kvxfer.control.connection import Connection
from kvxfer.control.reactor import Reactor
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import SetupError, TransferError
from kvxfer.protocol import codec
from kvxfer.protocol.messages import Bye, Hello

_RETRY_SECONDS = 0.05
# An endpoint with a secret and one without may hang up on each other before either says why.
_SILENT_REFUSALS = 20


class Dialer:
    def __init__(
        self,
        reactor: Reactor,
        connection: Connection,
        keys: Sequence[Key],
        introduce: Callable[[Connection], Hello],
    ) -> None:
        self._reactor = reactor
        self._connection = connection
        self._keys = list(keys)
        self._introduce = introduce
        self._zmq: ZmqSocket | None = None
        self._task: asyncio.Task[None] | None = None
        self._silent_refusals = 0

    def start(self) -> None:
        if not self._connection.error:
            self._task = self._reactor.spawn(self._resolve())

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._zmq:
            self._zmq.close(linger=self._connection.zmq is not None)

    async def _resolve(self) -> None:
        host = parse_address(self._connection.address)[0]
        try:
            # Not by ZMQ, whose one I/O thread would hold up every other peer meanwhile.
            self._connection.dialed_host = await asyncio.to_thread(resolve, host)
        except SetupError as error:
            self._reactor.guarded(self._connection.close, TransferError("peer_lost", str(error)))
        else:
            self._reactor.guarded(self._connect)

    def _connect(self) -> None:
        connection = self._connection
        if connection.error:
            return
        host = str(connection.dialed_host)
        hello = self._introduce(connection)
        try:
            self._zmq = port = ZmqSocket(self._reactor, zmq.DEALER, self._read)
            port.socket.set(zmq.IPV6, ":" in host)
            port.socket.set(zmq.RECONNECT_IVL, int(_RETRY_SECONDS * 1000))
            if self._keys:
                self._keys[0].secure_dialer(port.socket)
                hello.proof = self._keys[0].proof(b"dial", connection.id)
            port.monitor(self._on_event)
            port.socket.connect(
                f"tcp://{format_address(host, parse_address(connection.address)[1])}"
            )
        except zmq.ZMQError as error:
            connection.close(
                TransferError("peer_lost", f"cannot dial {connection.address}: {error}")
            )
            return
        port.watch()
        port.send(codec.encode(hello))

    def _on_event(self, event: int) -> None:
        connection = self._connection
        if event == zmq.EVENT_CONNECTED:
            return
        if connection.is_open or self._drained_and_open():
            connection.disconnected()
            return
        self._silent_refusals += event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and len(self._keys) > 1:
            self._keys.pop(0)
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            connection.close(
                TransferError("auth", f"{connection.address} does not accept our secret")
            )
        elif (
            event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL or self._silent_refusals > _SILENT_REFUSALS
        ):
            state = "has no secret, while we have one" if self._keys else "needs a secret"
            connection.close(
                TransferError("auth", f"{connection.address} {state}, or is not kvxfer")
            )
        if self._zmq and not connection.error:
            self._zmq.close()
            self._reactor.loop.call_later(_RETRY_SECONDS, self._reactor.guarded, self._connect)

    def _drained_and_open(self) -> bool:
        """The peer's hello or refusal may be waiting behind the news of its going."""
        assert self._zmq is not None
        self._zmq.drain()
        return self._connection.is_open

    def _read(self) -> None:
        port, connection = self._zmq, self._connection
        assert port is not None
        data = port.socket.recv()
        port.skip_rest()
        try:
            message = codec.decode(data)
        except ValueError as error:
            connection.breach(str(error))
            return
        if connection.is_open or isinstance(message, Bye):
            connection.deliver(message)
        elif isinstance(message, Hello):
            self._greet(port, message)

    def _greet(self, port: ZmqSocket, hello: Hello) -> None:
        connection = self._connection
        try:
            if self._keys and not self._keys[0].proves(b"accept", connection.id, hello.proof):
                raise TransferError("auth", f"{connection.address} does not know our secret")
            hello.check_version()
            connection.handler.greeted(hello)
        except TransferError as error:
            port.send(codec.encode(Bye.of(error)))
            connection.close(error)
        else:
            connection.open(port, None)
