"""A Unix socket beside a connection's ZMQ connection, between endpoints on one host.

Through ZMQ a message wakes an I/O thread on each side before its reader, and on an idle host those
wake-ups take longer than a small transfer itself. This wakes the reader alone.
"""

import socket
from collections.abc import Callable

from kvxfer.control.reactor import Reactor
from kvxfer.native import _core
from kvxfer.util import forks

_BURST = 32  # messages in one turn of the loop
_READING = b"."


class UnixControl:
    """Carries what fits, once the peer has said that it reads. Used under the reactor's lock."""

    def __init__(
        self, reactor: Reactor, connection: socket.socket, on_message: Callable[[bytes], None]
    ) -> None:
        """On the control thread. `connection` stays the caller's to close."""
        self._reactor = reactor
        self._on_message = on_message
        self._peer_reads = self.closed = False
        try:
            self._socket = connection.dup()
        except OSError:  # no descriptor is left, so both sides' messages stay with ZMQ
            self.closed = True
            return
        self._fd = self._socket.fileno()
        forks.close_in_children(self._fd)
        reactor.loop.add_reader(self._fd, reactor.guarded, self.drain)
        _core.send_packet(self._fd, _READING)

    def send(self, data: bytes) -> bool:
        """Never blocks. Returns False if the message must go through ZMQ."""
        return self._peer_reads and not self.closed and _core.send_packet(self._fd, data)

    def drain(self, most: int = _BURST) -> None:
        for _ in range(most):
            if self.closed or (data := _core.receive_packet(self._fd)) is None:
                return
            if not data:
                return self.close()  # ZMQ tells whether the connection has ended
            if self._peer_reads:
                self._on_message(data)
            self._peer_reads = True

    def close(self) -> None:
        """On the control thread."""
        if not self.closed:
            self.closed = True
            self._reactor.loop.remove_reader(self._fd)
            self._socket.close()
