"""A connection: one unbroken, ordered conversation with one peer."""

import logging
import socket
import time
from collections.abc import Callable

from kvxfer.control.reactor import Reactor
from kvxfer.control.unix_control import UnixControl
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import TransferError, printable
from kvxfer.protocol import codec
from kvxfer.protocol.machine import own_error
from kvxfer.protocol.messages import Bye, Hello, Message, Ping, peer_error
from kvxfer.util.limits import MAX_QUEUED_MESSAGES
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
HEARTBEAT_SECONDS = 0.25
_STALL_SECONDS = 1.0  # after a pause of our own, what the peer said meanwhile is read first
_QUIET_SHARE = 0.12  # of `peer_timeout`; by default, TCP mends any shorter outage within 3 s


class Handler:
    """What uses a connection. Each call is made under the reactor's lock, on the control thread."""

    def held_up(self, why: str) -> None:
        """An attempt to dial has failed, and another will follow."""

    def greeted(self, hello: Hello) -> None:
        """Check the peer's hello. Raise TransferError to refuse it."""

    def opened(self) -> None:
        """Messages may flow from now on."""

    def received(self, message: Message) -> None:
        """Any exception ends the connection. Only a ValueError blames the peer for that."""

    def lost(self, error: TransferError) -> None:
        """The connection has ended, perhaps before it opened."""


class Connection:
    """ZMQ reconnects silently, so messages are numbered, and a gap or a disconnect is final."""

    handler: Handler

    def __init__(
        self,
        reactor: Reactor,
        connection_id: bytes,
        address: str,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        self.id = connection_id
        self.address = address
        self.dialed_host: str | None = None
        self.zmq: ZmqSocket | None = None
        self.is_open = False
        self.error: TransferError | None = None
        """Why it ended."""
        self._reactor = reactor
        self._on_closed = on_closed
        self._to: bytes | None = None
        self._backlog: list[Message] = []
        self._sent = self._received = 0
        self._sent_at_tick = self._received_at_tick = 0
        self._last_heard = self._last_beat = 0.0
        self._stuck = self._quiet = False
        self._unix: UnixControl | None = None
        self._early: dict[int, Message] = {}  # have overtaken one that goes the other way

    @property
    def is_quiet(self) -> bool:
        """Whether the peer has missed several heartbeats, though it does not count as lost yet."""
        return self._quiet and self._received == self._received_at_tick

    def open(self, zmq: ZmqSocket, to: bytes | None) -> None:
        self.zmq, self._to, self.is_open = zmq, to, True
        self._last_heard = time.monotonic()
        backlog, self._backlog = self._backlog, []
        for message in backlog:
            self.send(message)
        self.handler.opened()

    def add_unix_socket(self, unix: socket.socket) -> None:
        """Let messages use a Unix socket to the peer too. Their numbers keep them in order."""
        if self.is_open and (not self._unix or self._unix.closed):
            self._unix = UnixControl(self._reactor, unix, self.read)

    def send(self, message: Message) -> None:
        """Never blocks. Until the connection opens, messages wait; after it, they drop.

        It raises only if the message cannot be encoded, and the connection then goes on without it.
        """
        if not self.is_open:
            if not self.error and len(self._backlog) < MAX_QUEUED_MESSAGES:
                self._backlog.append(message)
            return
        assert self.zmq is not None
        message.connection, message.n = self.id, self._sent + 1
        data = codec.encode(message)
        self._sent += 1
        if self._unix and self._unix.send(data):
            return
        if not self.zmq.send(data, self._to) and not self._stuck:
            self._stuck = True
            self._reactor.soon(self.disconnected)

    def read(self, data: bytes) -> None:
        try:
            message = codec.decode(data)
        except ValueError as error:
            self.breach(str(error))
        else:
            self.deliver(message)

    def deliver(self, message: Message) -> None:
        if self._unix and 1 < message.n - self._received <= MAX_QUEUED_MESSAGES:
            self._early[message.n] = message
            return
        self._handle(message)
        while self._received + 1 in self._early:
            self._handle(self._early.pop(self._received + 1))

    def _handle(self, message: Message) -> None:
        self._received += 1
        if isinstance(message, Bye):
            self.close(peer_error(message, self.address), tell=False)
        elif message.connection != self.id or message.n != self._received:
            self.close(TransferError("peer_lost", f"messages from {self.address} were lost"))
        else:
            try:
                self.handler.received(message)
            except ValueError as error:
                self.breach(f"{message.__struct_config__.tag}: {error!r}")
                log.debug("a message was refused", exc_info=True, extra={"peer": self.address})
            except Exception as error:
                self.close(own_error(error))
                log.exception("a message could not be handled", extra={"peer": self.address})

    def breach(self, what: str) -> None:
        self.close(TransferError("protocol", f"a message broke the protocol ({printable(what)})"))

    def disconnected(self) -> None:
        for way in (self._unix, self.zmq):  # what it said before it went still counts
            if way and self.is_open:
                way.drain(MAX_QUEUED_MESSAGES)
        self.close(
            TransferError("peer_lost", f"the connection to {self.address} ended"), tell=False
        )

    def beat(self, now: float, peer_timeout: float) -> None:
        """Send a heartbeat if nothing else left lately. A peer that is silent is lost."""
        if self._received != self._received_at_tick:
            self._received_at_tick, self._last_heard = self._received, now
            self._quiet = False
        elif now - self._last_beat < _STALL_SECONDS:
            self._quiet = now - self._last_heard > max(_QUIET_SHARE * peer_timeout, _STALL_SECONDS)
            if now - self._last_heard > peer_timeout:
                silence = f"{self.address} was silent for {peer_timeout:g} s"
                self.close(TransferError("peer_lost", silence))
        if now - self._last_beat >= 0.9 * HEARTBEAT_SECONDS:
            if self._sent == self._sent_at_tick:
                self.send(Ping())
            self._sent_at_tick, self._last_beat = self._sent, now

    def close(self, error: TransferError, *, tell: bool = True) -> None:
        """On the control thread."""
        if self.error:
            return
        if tell and self.is_open:
            self.send(Bye.of(error))
        self.error, self.is_open = error, False
        self._backlog.clear()
        self._early.clear()
        if self._unix:
            self._unix.close()
        self._on_closed(self)
        self.handler.lost(error)
