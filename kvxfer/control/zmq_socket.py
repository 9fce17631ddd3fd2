"""A ZMQ socket on the reactor's loop."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq

from kvxfer.control.reactor import Reactor
from kvxfer.control.zmq_monitor import Monitor
from kvxfer.util.limits import MAX_MESSAGE_BYTES, MAX_QUEUED_MESSAGES

# Plain ints: the enums' operators cost more than the calls.
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_BURST = 32  # messages in one turn of the loop
_LINGER_MS = 500  # for the last acknowledgement and the bye
_NO_SUCH_KIND = 999


def start_threads(context: zmq.Context[Any]) -> None:
    """Have ZMQ start its threads now. It would at the first dial, and abort with no descriptors."""
    with suppress(zmq.ZMQError):  # it starts them before it looks at the kind
        context.socket(_NO_SUCH_KIND)


class ZmqSocket:
    """Used under the reactor's lock, from any thread; but `watch` and `close` on the loop's."""

    def __init__(self, reactor: Reactor, kind: int, on_readable: Callable[[], None]) -> None:
        self._reactor = reactor
        self._on_readable = on_readable
        self._draining = False
        self._monitor: Monitor | None = None
        self.socket = reactor.context.socket(kind)
        self.socket.set(zmq.LINGER, 0)
        self.socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.socket.set(zmq.SNDHWM, MAX_QUEUED_MESSAGES)
        self._fd: Any = self.socket.get(zmq.FD)

    def monitor(self, on_event: Callable[[int, int], None]) -> None:
        self._monitor = Monitor(self._reactor, self.socket, on_event)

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
        """Never blocks. Returns False if the peer is gone, or its queue is full.

        If it is interrupted, the message has left whole or not at all.
        """
        socket = self.socket
        try:
            if to is not None:
                socket.send(to, _MORE)
            socket.send(data, _NOBLOCK)
            sent = True
        except zmq.ZMQError:
            sent = False
        except BaseException:
            # A signal's exception may have come between the frames, even from within pyzmq, and the
            # next message would go to this peer. If it has not, a ROUTER drops the lone frame.
            if to is not None:
                with suppress(zmq.ZMQError):
                    socket.send(data, _NOBLOCK)
            raise
        # ZMQ's descriptor signals edges, and a send may have swallowed one.
        if not (self._draining or socket.closed) and socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            self._reactor.soon(self.drain)
        return sent

    def close(self, *, linger: bool = False) -> None:
        if self.socket.closed:
            return
        self._reactor.loop.remove_reader(self._fd)
        (self._monitor or self.socket).close(_LINGER_MS if linger else 0)
