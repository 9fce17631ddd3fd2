"""A ZMQ socket on the reactor's loop."""

import itertools
import struct
from collections.abc import Callable
from typing import Any

import zmq

from kvxfer.control.reactor import Reactor
from kvxfer.util import forks
from kvxfer.util.limits import MAX_MESSAGE_BYTES, MAX_QUEUED_MESSAGES

# Plain ints: the enums' operators cost more than the calls.
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_BURST = 32  # messages in one turn of the loop
_LINGER_MS = 500  # for the last acknowledgement and the bye
_monitor_numbers = itertools.count()
_OPENED = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED
_WATCHED = (
    _OPENED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class ZmqSocket:
    """Used under the reactor's lock, from any thread; but `watch` and `close` on the loop's."""

    def __init__(self, reactor: Reactor, kind: int, on_readable: Callable[[], None]) -> None:
        self._reactor = reactor
        self._on_readable = on_readable
        self._draining = False
        self._monitor: ZmqSocket | None = None
        self.socket = reactor.context.socket(kind)
        self.socket.set(zmq.LINGER, 0)
        self.socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.socket.set(zmq.SNDHWM, MAX_QUEUED_MESSAGES)
        self._fd: Any = self.socket.get(zmq.FD)

    def monitor(self, on_event: Callable[[int], None]) -> None:
        def read() -> None:
            event, value = struct.unpack("=HI", monitor.socket.recv_multipart(_NOBLOCK)[0])
            if event & _OPENED:
                forks.close_in_children(value)
            elif event == zmq.EVENT_DISCONNECTED:
                forks.forget(value)
            on_event(event)

        address = f"inproc://monitor-{next(_monitor_numbers)}"
        self.socket.monitor(address, _WATCHED)
        self._monitor = monitor = ZmqSocket(self._reactor, zmq.PAIR, read)
        monitor.socket.set(zmq.RCVHWM, 0)  # a full monitor would block ZMQ's own thread
        monitor.socket.connect(address)

    def watch(self) -> None:
        self._reactor.loop.add_reader(self._fd, self._reactor.guarded, self.drain)
        self._reactor.soon(self.drain)
        if self._monitor:
            self._monitor.watch()

    def drain(self, most: int = _BURST) -> None:
        """Call `on_readable` for each message that waits."""
        socket, self._draining = self.socket, True
        try:
            for _ in range(most):
                if socket.closed or not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                    return
                self._on_readable()
            self._reactor.soon(self.drain)
        finally:
            self._draining = False

    def skip_rest(self) -> None:
        while self.socket.get(_RCVMORE):
            self.socket.recv(_NOBLOCK)

    def send(self, data: bytes, to: bytes | None = None) -> bool:
        """Never blocks. Returns False if the peer is gone, or its queue is full."""
        socket = self.socket
        try:
            if to is not None:
                socket.send(to, _MORE)
            socket.send(data, _NOBLOCK)
            sent = True
        except zmq.ZMQError:
            sent = False
        # ZMQ's descriptor signals edges, and a send may have swallowed one.
        if not (self._draining or socket.closed) and socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            self._reactor.soon(self.drain)
        return sent

    def close(self, *, linger: bool = False) -> None:
        if self.socket.closed:
            return
        self._reactor.loop.remove_reader(self._fd)
        if self._monitor:
            self.socket.disable_monitor()
            self._monitor.close()
        self.socket.close(_LINGER_MS if linger else 0)
