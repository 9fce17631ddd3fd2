"""The listening side of links."""

from collections.abc import Callable, Sequence

import zmq

from kvxfer.control import auth
from kvxfer.control.address import format_address
from kvxfer.control.connection import Connection
from kvxfer.control.reactor import Reactor
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import SetupError, TransferError, printable
from kvxfer.protocol import wire
from kvxfer.protocol.wire import Message


class Listener:
    def __init__(
        self,
        reactor: Reactor,
        host: str,
        port: int,
        keys: Sequence[auth.Key],
        introduce: Callable[[], Message],
        admit: Callable[[bytes, str, Message], Connection],
        on_refusal: Callable[[str, TransferError], None],
    ) -> None:
        """`admit(link id, address, hello)` returns the new link, or raises TransferError."""
        self._keys = keys
        self._introduce = introduce
        self._admit = admit
        self._on_refusal = on_refusal
        self._links: dict[bytes, Connection] = {}  # by ZMQ's name for the connection
        self._zap: ZmqSocket | None = None
        self._port = ZmqSocket(reactor, zmq.ROUTER, self._read)
        socket = self._port.socket
        socket.set(zmq.ROUTER_MANDATORY, 1)  # so that a heartbeat notices a disconnect
        socket.set(zmq.IPV6, ":" in host)
        socket.set(zmq.BACKLOG, 1024)
        if keys:
            self._zap = ZmqSocket(reactor, zmq.REP, self._check_key)
            self._zap.socket.bind("inproc://zeromq.zap.01")
            auth.secure_listener(socket)
        self._port.monitor(self._on_event)
        try:
            socket.bind(f"tcp://{format_address(host, port)}")
        except zmq.ZMQError as error:
            self.close()
            why = zmq.strerror(error.errno or 0)
            raise SetupError(f"cannot listen on {format_address(host, port)}: {why}") from None
        self.port_number = int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        for each in filter(None, (self._zap, self._port)):
            each.watch()

    def forget(self, link: Connection) -> None:
        self._links = {name: each for name, each in self._links.items() if each is not link}

    def close(self) -> None:
        self._port.close(linger=True)
        if self._zap:
            self._zap.close()

    def _check_key(self) -> None:
        assert self._zap is not None
        socket = self._zap.socket
        socket.send_multipart(auth.answer_zap(socket.recv_multipart(), self._keys))

    def _on_event(self, event: int) -> None:
        if event in (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL):
            self._on_refusal("a stranger", TransferError("auth", "its secret is not ours"))

    def _read(self) -> None:
        socket = self._port.socket
        name = socket.recv()
        link = self._links.get(name)
        if link is None:
            self._read_stranger(name, socket.recv(copy=False))
            return
        data = socket.recv()
        self._port.skip_rest()
        link.read(data)

    def _read_stranger(self, name: bytes, frame: zmq.Frame) -> None:
        self._port.skip_rest()
        address = printable(frame.get("Peer-Address")).removeprefix("::ffff:")
        try:
            message = wire.decode(frame.bytes)
            if message["type"] == "hello":
                self._greet(name, address, message, self._key_of(frame))
            elif message["type"] != "bye":
                self._refuse(
                    name, TransferError("peer_lost", "the link has ended, or we restarted")
                )
        except ValueError as error:
            refusal = TransferError("protocol", f"a message was not understood: {printable(error)}")
            self._on_refusal(address, refusal)
            self._refuse(name, refusal)
        except TransferError as error:
            self._on_refusal(address, error)
            self._refuse(name, error)

    def _key_of(self, frame: zmq.Frame) -> auth.Key | None:
        """The key that the connection was admitted with.

        Its proof must be of that one, or a holder of one secret could relay the other's proofs.
        """
        if not self._keys:
            return None
        public = str(frame.get("User-Id")).encode()
        return next(key for key in self._keys if key.public == public)

    def _greet(self, name: bytes, address: str, hello: Message, key: auth.Key | None) -> None:
        wire.check_version(hello)
        link_id = hello.get("link")
        if type(link_id) is not bytes or len(link_id) != 16:
            raise ValueError("its link is missing or wrong")
        if key and not key.proves(b"dial", link_id, hello.get("proof")):
            raise TransferError("auth", "the proof of the secret is wrong")
        link = self._admit(link_id, f"{address}/{link_id[:3].hex()}", hello)
        answer = {"type": "hello", "link": link_id, **self._introduce()}
        if key:
            answer["proof"] = key.proof(b"accept", link_id)
        self._links[name] = link
        self._port.send(wire.encode(answer), name)
        link.open(self._port, name)

    def _refuse(self, name: bytes, error: TransferError) -> None:
        self._port.send(wire.encode({"type": "bye", **wire.error_fields(error)}), name)
