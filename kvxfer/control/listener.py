"""The listening side of connections."""

import socket as sockets
from collections.abc import Callable, Sequence
from contextlib import suppress

import zmq

from kvxfer.control import auth
from kvxfer.control.address import format_address
from kvxfer.control.connection import Connection
from kvxfer.control.messenger import Messenger
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import SetupError, TransferError, printable
from kvxfer.native import _core
from kvxfer.protocol import codec
from kvxfer.protocol.messages import Bye, Hello

_BURST = 32  # keys in one turn of the loop


class Listener:
    def __init__(
        self,
        messenger: Messenger,
        host: str,
        port: int,
        keys: Sequence[auth.Key],
        introduce: Callable[[Connection], Hello],
        admit: Callable[[bytes, str, Hello], Connection],
        on_refusal: Callable[[str, TransferError], None],
    ) -> None:
        """`admit(connection id, address, hello)` returns a connection, or raises TransferError."""
        self._reactor, self._keys = messenger.reactor, keys
        self._admitted: dict[bytes, auth.Key] = {}  # a key may be withdrawn before its hello comes
        self._introduce = introduce
        self._admit = admit
        self._on_refusal = on_refusal
        self._hosts: dict[int, str | None] = {}  # by descriptor
        self._last_event = 0
        self._zap: zmq.Socket[bytes] | None = None
        self._zmq = ZmqSocket(messenger, zmq.ROUTER, self._read_stranger)
        socket = self._zmq.socket
        socket.set(zmq.ROUTER_MANDATORY, 1)  # so that a heartbeat notices a disconnect
        socket.set(zmq.IPV6, ":" in host)
        socket.set(zmq.BACKLOG, 1024)
        if keys:
            self._zap = self._reactor.context.socket(zmq.REP)
            self._zap.bind("inproc://zeromq.zap.01")
            auth.secure_listener(socket)
        self._zmq.monitor(self._on_event)
        try:
            socket.bind(f"tcp://{format_address(host, port)}")
        except zmq.ZMQError as error:
            self.close()
            why = zmq.strerror(error.errno or 0)
            raise SetupError(f"cannot listen on {format_address(host, port)}: {why}") from None
        self.port_number = int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        if zap := self._zap:
            self._reactor.loop.add_reader(
                zap.fileno(), self._reactor.guarded, self._check_keys, zap
            )
            self._reactor.soon(self._check_keys, zap)
        self._zmq.watch()

    def close(self) -> None:
        self._zmq.close(linger=True)
        if self._zap and not self._zap.closed:
            self._reactor.loop.remove_reader(self._zap.fileno())
            self._zap.close(0)

    def _check_keys(self, zap: zmq.Socket[bytes]) -> None:
        for _ in range(_BURST):
            if zap.closed or not zap.poll(0):
                return
            self._check_key(zap)
        self._reactor.soon(self._check_keys, zap)

    def _check_key(self, socket: zmq.Socket[bytes]) -> None:
        request = socket.recv_multipart()
        keys = list(self._keys)
        self._admitted |= {key.public: key for key in keys}
        answer = auth.answer_zap(request, keys)
        socket.send_multipart(answer)
        if answer[2] != b"200":
            address = _host(request[3].decode(errors="replace"))
            self._on_refusal(address, TransferError("auth", "its secret is not ours"))

    def _on_event(self, event: int, fd: int) -> None:
        """ZMQ names no peer for a failed handshake, but next reports its descriptor's end."""
        if event == zmq.EVENT_ACCEPTED:
            self._hosts[fd] = _peer_host(fd, self.port_number)
        elif event == zmq.EVENT_DISCONNECTED:
            host = self._hosts.pop(fd, None) or "a peer that left before its address was read"
            if self._last_event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                why = "it has no secret" if self._keys else "it has a secret while we have none"
                self._on_refusal(host, TransferError("auth", f"{why}, or is not kvxfer"))
        self._last_event = event

    def _read_stranger(self, mail: _core.Mail) -> None:
        name, address = mail.name, _host(mail.address)
        try:
            message = codec.decode(mail.data)
            if isinstance(message, Hello):
                self._greet(name, address, message, self._key_of(mail))
            elif not isinstance(message, Bye):
                self._refuse(
                    name, TransferError("peer_lost", "the connection has ended, or we restarted")
                )
        except ValueError as error:
            refusal = TransferError("protocol", f"a message was not understood: {printable(error)}")
            self._on_refusal(address, refusal)
            self._refuse(name, refusal)
        except TransferError as error:
            self._on_refusal(address, error)
            self._refuse(name, error)

    def _key_of(self, mail: _core.Mail) -> auth.Key | None:
        """The key that the connection was admitted with.

        Its proof must be of that one, or a holder of one secret could relay the other's proofs.
        """
        if not self._keys:
            return None
        return self._admitted[mail.user]

    def _greet(self, name: bytes, address: str, hello: Hello, key: auth.Key | None) -> None:
        hello.check_version()
        if len(connection_id := hello.connection) != 16:
            raise ValueError("its connection id is missing or wrong")
        if key and not key.proves(b"dial", connection_id, hello.proof):
            raise TransferError("auth", "the proof of the secret is wrong")
        connection = self._admit(connection_id, f"{address}/{connection_id[:3].hex()}", hello)
        answer = self._introduce(connection)
        if key:
            answer.proof = key.proof(b"accept", connection_id)
        self._zmq.send(codec.encode(answer), name)
        connection.open(self._zmq, name)

    def _refuse(self, name: bytes, error: TransferError) -> None:
        self._zmq.send(codec.encode(Bye.of(error)), name)


def _peer_host(fd: int, port: int) -> str | None:
    """None if ZMQ has closed the connection meanwhile. The descriptor is only borrowed."""
    with suppress(OSError):
        # Declared non-blocking, or a default timeout would change the descriptor's flags.
        kind = sockets.SOCK_STREAM | sockets.SOCK_NONBLOCK
        borrowed = sockets.socket(sockets.AF_INET6, kind, 0, fd)
        try:
            if borrowed.getsockname()[1:2] == (port,):
                return _host(borrowed.getpeername()[0])
        finally:
            borrowed.detach()
    return None


def _host(address: object) -> str:
    return printable(address).removeprefix("::ffff:")
