"""A connection: one unbroken, ordered conversation with one peer."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from kvxfer.control.messenger import Messenger
from kvxfer.control.zmq_socket import ZmqSocket
from kvxfer.errors import TransferError, printable
from kvxfer.native import _core
from kvxfer.protocol import codec
from kvxfer.protocol.failures import own_error
from kvxfer.protocol.messages import Bye, Hello, Message, Ping, peer_error
from kvxfer.util import forks
from kvxfer.util.limits import MAX_QUEUED_MESSAGES
from kvxfer.util.logs import Shielded

MailKind = _core.MailKind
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

    def opened(self, link: _core.Link) -> None:
        """Messages may flow from now on. Those that are taken at the `link` are not `received`."""

    def received(self, message: Message) -> None:
        """Any exception ends the connection. Only a ValueError blames the peer for that."""

    def lost(self, error: TransferError) -> None:
        """The connection has ended, perhaps before it opened."""


class Connection:
    """ZMQ reconnects silently, so messages are numbered, and a gap or a disconnect is final.

    While it is open, its link (`native/control/link.h`) numbers them and keeps them in order.
    """

    handler: Handler

    def __init__(
        self,
        messenger: Messenger,
        connection_id: bytes,
        address: str,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        self.id = connection_id
        self.address = address
        self.dialed_host: str | None = None
        self.zmq: ZmqSocket | None = None
        self.error: TransferError | None = None
        """Why it ended."""
        self._messenger, self._native = messenger, messenger.native
        self._on_closed = on_closed
        self._link: _core.Link | None = None  # while it is open
        self._unix: socket.socket | None = None
        self._backlog: list[Message] = []
        self._sent_at_tick = self._received_at_tick = 0
        self._last_heard = self._last_beat = 0.0
        self._quiet = False

    @property
    def is_open(self) -> bool:
        return self._link is not None

    @property
    def is_quiet(self) -> bool:
        """Whether the peer has missed several heartbeats, though it does not count as lost yet."""
        link = self._link
        return self._quiet and link is not None and link.received == self._received_at_tick

    def open(self, zmq: ZmqSocket, name: bytes = b"") -> None:
        """`name` is what a listener's socket calls the connection."""
        assert zmq.port is not None
        link = self._native.open_link(zmq.port, name, self.id)
        self.zmq, self._link, self._last_heard = zmq, link, time.monotonic()
        self._messenger.readers[link.key] = self._read
        backlog, self._backlog = self._backlog, []
        for message in backlog:
            self.send(message)
        self.handler.opened(link)
        self._native.resume(link)

    def add_unix_socket(self, unix: socket.socket) -> None:
        """Let messages use a Unix socket to the peer too. It stays the caller's to close."""
        if not self._link or self._native.has_unix_socket(self._link):
            return
        self._close_unix_socket()
        with suppress(OSError):  # with no descriptor left, both sides' messages stay with ZMQ
            self._unix = unix.dup()
        if self._unix:
            forks.close_in_children(self._unix.fileno())
            self._native.add_unix_socket(self._link, self._unix.fileno())

    def send(self, message: Message) -> None:
        """Never blocks. Until the connection opens, messages wait; after it, they drop.

        It raises only if the message cannot be encoded, and the connection then goes on without it.
        """
        if self._link:
            self._native.send(self._link, codec.encode(message))
        elif not self.error and len(self._backlog) < MAX_QUEUED_MESSAGES:
            self._backlog.append(message)

    def _read(self, mail: _core.Mail) -> None:
        match mail.kind:
            case MailKind.MESSAGE | MailKind.MALFORMED:
                self._read_message(mail)
            case MailKind.BREACH:
                self.breach(mail.data.decode())
            case MailKind.LOST:
                self.close(TransferError("peer_lost", f"messages from {self.address} were lost"))
            case MailKind.STUCK:  # later, as that reads the mail, which may have one for each peer
                self._messenger.reactor.soon(self.disconnected)
            case MailKind.FAILED:
                self.close(own_error(RuntimeError(mail.data.decode(errors="replace"))))
        if mail.waits and self._link:
            self._native.resume(self._link)

    def _read_message(self, mail: _core.Mail) -> None:
        try:
            message = codec.decode(mail.data)  # which also says best what is wrong with one
        except ValueError as error:
            return self.breach(str(error))
        if isinstance(message, Bye):
            return self.close(peer_error(message, self.address), tell=False)
        try:
            if mail.kind is MailKind.MALFORMED:
                raise ValueError("a field is missing or wrong")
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
        if self._link and self.zmq:  # what it said before it went still counts
            self._native.read_unix_socket(self._link, MAX_QUEUED_MESSAGES)
            self.zmq.drain()
        self.close(
            TransferError("peer_lost", f"the connection to {self.address} ended"), tell=False
        )

    def beat(self, now: float, peer_timeout: float) -> None:
        """Send a heartbeat if nothing else left lately. A peer that is silent is lost."""
        if not (link := self._link):
            return
        if link.received != self._received_at_tick:
            self._received_at_tick, self._last_heard = link.received, now
            self._quiet = False
        elif now - self._last_beat < _STALL_SECONDS:
            self._quiet = now - self._last_heard > max(_QUIET_SHARE * peer_timeout, _STALL_SECONDS)
            if now - self._last_heard > peer_timeout:
                silence = f"{self.address} was silent for {peer_timeout:g} s"
                self.close(TransferError("peer_lost", silence))
        if now - self._last_beat >= 0.9 * HEARTBEAT_SECONDS:
            if link.sent == self._sent_at_tick:
                self.send(Ping())
            self._sent_at_tick, self._last_beat = link.sent, now

    def close(self, error: TransferError, *, tell: bool = True) -> None:
        """On the control thread."""
        if self.error:
            return
        if link := self._link:
            if tell:
                self.send(Bye.of(error))
            self._native.close_link(link)
            del self._messenger.readers[link.key]
        self.error, self._link = error, None
        self._backlog.clear()
        self._close_unix_socket()
        self._on_closed(self)
        self.handler.lost(error)

    def _close_unix_socket(self) -> None:
        if self._unix:
            self._unix.close()
            self._unix = None
