"""A ZMQ socket that Python sets up, and the messenger then reads."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq
import zmq.backend

from kvxfer.control.messenger import Messenger
from kvxfer.control.zmq_monitor import Monitor
from kvxfer.native import _core
from kvxfer.util.limits import MAX_MESSAGE_BYTES, MAX_QUEUED_MESSAGES

_EXTENSION = inspect.getfile(zmq.backend.Socket)
_LINGER_MS = 500  # for the last acknowledgement and the bye
_NO_SUCH_KIND = 999


def start_threads(context: zmq.Context[Any]) -> None:
    """Have ZMQ start its threads now. It would at the first dial, and abort with no descriptors."""
    with suppress(zmq.ZMQError):  # it starts them before it looks at the kind
        context.socket(_NO_SUCH_KIND)


class ZmqSocket:
    """Used under the reactor's lock, on the control thread.

    `on_stranger` gets each message that belongs to no open connection.
    """

    def __init__(
        self, messenger: Messenger, kind: int, on_stranger: Callable[[_core.Mail], object]
    ) -> None:
        self._messenger, self._kind, self._on_stranger = messenger, kind, on_stranger
        self._monitor: Monitor | None = None
        self.port: _core.Port | None = None
        """From `watch` until `close`. Meanwhile `socket` is the messenger's alone."""
        self.socket = messenger.reactor.context.socket(kind)
        self.socket.set(zmq.LINGER, 0)
        self.socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.socket.set(zmq.SNDHWM, MAX_QUEUED_MESSAGES)

    def monitor(self, on_event: Callable[[int, int], None]) -> None:
        self._monitor = Monitor(self._messenger.reactor, self.socket, on_event)

    def watch(self) -> None:
        routes = self._kind == zmq.ROUTER
        self.port = self._messenger.native.add_port(_EXTENSION, self.socket.underlying, routes)
        # Bound to us, which keeps the socket from being collected.
        self._messenger.readers[self.port.key] = self._read_stranger
        if self._monitor:
            self._monitor.watch()

    def drain(self) -> None:
        """Act on every message that has come."""
        if self.port:
            self._messenger.native.read_port(self.port, MAX_QUEUED_MESSAGES)
        self._messenger.deliver(MAX_QUEUED_MESSAGES)

    def send(self, data: bytes, to: bytes = b"") -> None:
        """For a connection that is not open. It never blocks, and the message may be lost."""
        if self.port:
            self._messenger.native.send_to(self.port, to, data)

    def close(self, *, linger: bool = False) -> None:
        if port := self.port:
            self._messenger.native.remove_port(port)
            self.port = None
            del self._messenger.readers[port.key]
        if not self.socket.closed:
            (self._monitor or self.socket).close(_LINGER_MS if linger else 0)

    def _read_stranger(self, mail: _core.Mail) -> None:
        self._on_stranger(mail)
