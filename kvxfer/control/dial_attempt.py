"""One try to open a connection: at one IP address, with one key."""

import asyncio
import socket
from contextlib import suppress
from enum import Enum, auto

import zmq

from kvxfer.control.address import format_address, parse_address
from kvxfer.control.auth import Key
from kvxfer.control.connection import Connection
from kvxfer.control.messenger import Messenger
from kvxfer.control.redial import connect
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.protocol import codec
from kvxfer.protocol.messages import Bye, Hello, peer_error

_NEVER_MS = 1 << 30  # with ZMQ's own word for never, a refused connection has no event
# ZMTP's greeting (https://rfc.zeromq.org/spec/23/) as far as the major version, and the place of
# the security mechanism in the rest.
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_MECHANISM = slice(12, 32)


class Failure(Enum):
    UNREACHABLE = auto()
    HUNG_UP = auto()
    WRONG_KEY = auto()
    WRONG_MECHANISM = auto()


_FAILURES: dict[int, Failure] = {
    zmq.EVENT_CONNECT_RETRIED: Failure.UNREACHABLE,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: Failure.WRONG_KEY,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: Failure.WRONG_MECHANISM,
}


class DialAttempt:
    """Used under the lock, on the control thread. The first to be greeted opens the connection."""

    def __init__(
        self, messenger: Messenger, connection: Connection, ip: str, key: Key | None, hello: Hello
    ) -> None:
        """Raises ZMQError. `hello` has a connection id that no other attempt has."""
        self.failure: asyncio.Future[Failure] = messenger.reactor.loop.create_future()
        """Cancelled if the attempt succeeds."""
        self._connection, self._ip, self._key, self._id = connection, ip, key, hello.connection
        self._hello_left = False
        self.zmq = port = ZmqSocket(messenger, zmq.DEALER, self._read)
        try:
            port.socket.set(zmq.IPV6, ":" in ip)
            port.socket.set(zmq.RECONNECT_IVL, _NEVER_MS)
            if key:
                key.secure_dialer(port.socket)
                hello.proof = key.proof(b"dial", self._id)
            port.monitor(self._on_event)
            port.socket.connect(f"tcp://{format_address(ip, parse_address(connection.address)[1])}")
        except BaseException:
            port.close()
            raise
        port.watch()
        port.send(codec.encode(hello))

    @property
    def won(self) -> bool:
        return self._connection.zmq is self.zmq

    def abandon(self) -> None:
        """A peer that is only slow will still read our hello, and must not take us for dead."""
        if tell := self._hello_left and self.zmq.port is not None:
            self.zmq.send(codec.encode(Bye("closed", "the dialer gave this attempt up")))
        self.zmq.close(linger=tell)

    def _on_event(self, event: int, _: int) -> None:
        if event in (zmq.EVENT_CONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED):
            self._hello_left = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            return
        self._hello_left = False
        if not self.won:
            self.zmq.drain()  # the peer's hello or refusal may wait behind the news of its going
        if self.won:
            self._connection.disconnected()
        elif not self.failure.done():
            self.failure.set_result(_FAILURES.get(event, Failure.HUNG_UP))

    def _read(self, mail: _core.Mail) -> None:
        connection = self._connection
        if connection.is_open or connection.error:
            return
        try:
            message = codec.decode(mail.data)
        except ValueError as error:
            return connection.breach(str(error))
        if isinstance(message, Bye):
            connection.close(peer_error(message, connection.address))
        elif isinstance(message, Hello):
            self._greet(message)

    def _greet(self, hello: Hello) -> None:
        connection = self._connection
        try:
            if self._key and not self._key.proves(b"accept", self._id, hello.proof):
                raise TransferError("auth", f"{connection.address} does not know our secret")
            hello.check_version()
            connection.handler.greeted(hello)
        except TransferError as error:
            self.zmq.send(codec.encode(Bye.of(error)))
            self.zmq.close(linger=True)
            connection.close(error)
        else:
            connection.id, connection.dialed_host = self._id, self._ip
            connection.open(self.zmq)
            self.failure.cancel()


async def wants_secret(ip: str, port: int) -> bool | None:
    """Read from a listener's greeting whether it has a secret. None: no greeting came.

    A listener that sees another mechanism than its own may hang up before its own has left, just as
    a proxy with nothing behind it does. It has no cause to while ours is withheld.
    """
    loop, greeting = asyncio.get_running_loop(), b""
    with suppress(OSError), await connect(ip, port) as probe:
        probe.send(_GREETING_START, socket.MSG_NOSIGNAL)
        while len(greeting) < _MECHANISM.stop and (more := await loop.sock_recv(probe, 64)):
            greeting += more
    if len(greeting) < _MECHANISM.stop or greeting[0] != _GREETING_START[0]:
        return None
    return greeting[_MECHANISM].rstrip(b"\0") != b"NULL"
