"""What happens to a ZMQ socket's TCP connections."""

import asyncio
import itertools
import os
import struct
from collections.abc import Callable

import zmq

from kvxfer.control.acceptor import PAUSE_SECONDS, AcceptWarning
from kvxfer.control.reactor import Reactor
from kvxfer.util import descriptors, forks

_EVENT = struct.Struct("=HI")
_NOBLOCK, _ACCEPT_FAILED = int(zmq.NOBLOCK), int(zmq.EVENT_ACCEPT_FAILED)
_OPENED = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED
_WATCHED = (
    _OPENED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_ACCEPT_FAILED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_MONITOR_STOPPED
)
_BURST = 256  # events in one turn of the loop
_PATIENCE_MS = 5000
_numbers = itertools.count()


class Monitor:
    """Passes each event, with its descriptor or error code, to `on_event`, on the control thread.

    With no descriptor left, ZMQ's I/O thread tries to accept in a tight loop, and has no setting
    against that. But it reports each failure here, and waits while our queue is full. So a
    listener's queue is bounded, and is read slowly for as long as such failures come.
    """

    def __init__(
        self, reactor: Reactor, watched: zmq.Socket[bytes], on_event: Callable[[int, int], None]
    ) -> None:
        self._reactor, self._watched, self._on_event = reactor, watched, on_event
        self._bounded = watched.get(zmq.TYPE) == zmq.ROUTER
        self._warning = AcceptWarning("a peer")
        self._pause: asyncio.TimerHandle | None = None
        self._events = reactor.context.socket(zmq.PAIR)
        try:
            address = f"inproc://monitor-{next(_numbers)}"
            watched.monitor(address, _WATCHED)
            self._events.set(zmq.RCVHWM, int(self._bounded))  # ZMQ's end adds 1000
            self._events.connect(address)
        except BaseException:
            self._events.close(0)
            raise
        self._fd = self._events.fileno()

    def watch(self) -> None:
        self._pause = None
        self._reactor.loop.add_reader(self._fd, self._reactor.guarded, self._read)
        self._reactor.soon(self._read)

    def close(self, linger_ms: int) -> None:
        """Close the watched socket too."""
        self._reactor.loop.remove_reader(self._fd)
        if self._pause:
            self._pause.cancel()
        if not self._bounded:
            self._watched.disable_monitor()
        self._watched.close(linger_ms)
        # `disable_monitor` would wait for the I/O thread, which may be waiting for us.
        while self._bounded and self._events.poll(_PATIENCE_MS):
            if self._next()[0] == zmq.EVENT_MONITOR_STOPPED:
                break
        self._events.close(0)

    def _next(self) -> tuple[int, int]:
        event, value = _EVENT.unpack(self._events.recv(_NOBLOCK))
        self._events.recv(_NOBLOCK)  # our own address
        return event, value

    def _read(self) -> None:
        failure = None
        for _ in range(_BURST):
            if self._events.closed or self._pause:
                return
            try:
                event, value = self._next()
            except zmq.Again:
                break
            if event == _ACCEPT_FAILED:
                failure = value if value in descriptors.EXHAUSTED else failure
                continue
            if event & _OPENED:
                forks.close_in_children(value)
            elif event == zmq.EVENT_DISCONNECTED:
                forks.forget(value)
            self._on_event(event, value)
        else:
            self._reactor.soon(self._read)
        if failure:
            loop = self._reactor.loop
            loop.remove_reader(self._fd)
            self._pause = loop.call_later(PAUSE_SECONDS / 2, self.watch)
            self._warning.give(OSError(failure, os.strerror(failure)))
