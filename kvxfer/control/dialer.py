"""The dialing side of a link: it tries until the peer is there, and then never reconnects."""

import asyncio
from collections.abc import Callable, Sequence

import zmq

from kvxfer.control.address import format_address, parse_address, resolve
from kvxfer.control.auth import Key
from kvxfer.control.connection import Connection
from kvxfer.control.reactor import Reactor
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import SetupError, TransferError
from kvxfer.protocol import wire
from kvxfer.protocol.wire import Message

_RETRY_SECONDS = 0.05
# An end with a secret and one without may hang up on each other before either says why.
_SILENT_REFUSALS = 20


class Dialer:
    def __init__(
        self,
        reactor: Reactor,
        link: Connection,
        keys: Sequence[Key],
        introduce: Callable[[], Message],
    ) -> None:
        self._reactor = reactor
        self._link = link
        self._keys = list(keys)
        self._introduce = introduce
        self._port: ZmqSocket | None = None
        self._task: asyncio.Task[None] | None = None
        self._silent_refusals = 0

    def start(self) -> None:
        if not self._link.error:
            self._task = self._reactor.spawn(self._resolve())

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._port:
            self._port.close(linger=self._link.port is not None)

    async def _resolve(self) -> None:
        host = parse_address(self._link.address)[0]
        try:
            # Not by ZMQ, whose one I/O thread would hold up every other peer meanwhile.
            self._link.dialed_host = await asyncio.to_thread(resolve, host)
        except SetupError as error:
            self._reactor.guarded(self._link.close, TransferError("peer_lost", str(error)))
        else:
            self._reactor.guarded(self._connect)

    def _connect(self) -> None:
        link = self._link
        if link.error:
            return
        host = str(link.dialed_host)
        hello = {"type": "hello", "link": link.id, **self._introduce()}
        try:
            self._port = port = ZmqSocket(self._reactor, zmq.DEALER, self._read)
            port.socket.set(zmq.IPV6, ":" in host)
            port.socket.set(zmq.RECONNECT_IVL, int(_RETRY_SECONDS * 1000))
            if self._keys:
                self._keys[0].secure_dialer(port.socket)
                hello["proof"] = self._keys[0].proof(b"dial", link.id)
            port.monitor(self._on_event)
            port.socket.connect(f"tcp://{format_address(host, parse_address(link.address)[1])}")
        except zmq.ZMQError as error:
            link.close(TransferError("peer_lost", f"cannot dial {link.address}: {error}"))
            return
        port.watch()
        port.send(wire.encode(hello))

    def _on_event(self, event: int) -> None:
        link = self._link
        if event == zmq.EVENT_CONNECTED:
            return
        if link.is_open or self._drained_and_open():
            link.disconnected()
            return
        self._silent_refusals += event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and len(self._keys) > 1:
            self._keys.pop(0)
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            link.close(TransferError("auth", f"{link.address} does not accept our secret"))
        elif (
            event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL or self._silent_refusals > _SILENT_REFUSALS
        ):
            state = "has no secret, while we have one" if self._keys else "needs a secret"
            link.close(TransferError("auth", f"{link.address} {state}, or is not kvxfer"))
        if self._port and not link.error:
            self._port.close()
            self._reactor.loop.call_later(_RETRY_SECONDS, self._reactor.guarded, self._connect)

    def _drained_and_open(self) -> bool:
        """The peer's hello or refusal may be waiting behind the news of its going."""
        assert self._port is not None
        self._port.drain()
        return self._link.is_open

    def _read(self) -> None:
        port, link = self._port, self._link
        assert port is not None
        data = port.socket.recv()
        port.skip_rest()
        try:
            message = wire.decode(data)
        except ValueError as error:
            link.breach(str(error))
            return
        if link.is_open or message["type"] == "bye":
            link.deliver(message)
        elif message["type"] == "hello":
            self._greet(port, message)

    def _greet(self, port: ZmqSocket, hello: Message) -> None:
        link = self._link
        try:
            if self._keys and not self._keys[0].proves(b"accept", link.id, hello.get("proof")):
                raise TransferError("auth", f"{link.address} does not know our secret")
            wire.check_version(hello)
            link.handler.greeted(hello)
        except TransferError as error:
            port.send(wire.encode({"type": "bye", **wire.error_fields(error)}))
            link.close(error)
        else:
            link.open(port, None)
