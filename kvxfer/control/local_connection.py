"""Messages between a daemon and one program, and the news that the other has ended."""

import os
import socket
import struct
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

import msgpack

from kvxfer.control.reactor import Reactor
from kvxfer.native import _core
from kvxfer.protocol.codec import encode
from kvxfer.util import linux
from kvxfer.util.limits import MAX_MESSAGE_BYTES

_SO_PEERPIDFD = 77
_READS_AT_ONCE = 16
_UNWATCHED_GPU_SECONDS = 5.0


class Party(Protocol):
    """One side of a local connection. Each call comes under the lock.

    The first two come on whichever thread reads, and the others on the control thread.
    """

    def received(self, message: Any) -> None:
        """The message is an unchecked map."""

    def garbled(self, error: BaseException) -> None:
        """What came is no message, or `received` raised this."""

    def hung_up(self) -> None:
        """No more will come. The other process's GPU work may still be running."""

    def gone(self) -> None:
        """The other process can touch the pool no more. `hung_up` has come first."""


class LocalConnection:
    """Never blocks. Any thread that holds the lock may call it, but for `close`."""

    def __init__(
        self,
        reactor: Reactor,
        connection: socket.socket,
        party: Party,
        on_gpu: bool,
        unpacker: msgpack.Unpacker | None = None,
        native: _core.LocalSocket | None = None,
    ) -> None:
        connection.setblocking(False)
        self._reactor, self._connection, self._party = reactor, connection, party
        self._unpacker = new_unpacker() if unpacker is None else unpacker
        self._process = _peer_process(connection)
        # A socket closes before a GPU's context does. Where the kernel cannot say when the process
        # has ended, we can only give it time.
        self._grace = _UNWATCHED_GPU_SECONDS if on_gpu else 0.0
        self._socket = native or _core.local_socket(connection.fileno())
        self.at_end = False
        """Whether all has been read that will ever come."""
        self._unread: deque[Any] = deque()
        self._hung_up = self._closed = False
        reactor.soon(self._start)

    @property
    def clogged(self) -> bool:
        """The other side has long stopped reading, so nothing that can be refused may be added."""
        return self._socket.unsent > MAX_MESSAGE_BYTES

    def send(self, message: object) -> None:
        if self._socket.send(encode(message)):
            self._reactor.soon(self._flush)

    def read_here(self) -> None:
        """Deliver what has come, on this thread. A hang-up is left to the control thread."""
        try:
            for _ in range(_READS_AT_ONCE):
                if self._receive() < _core.LOCAL_READ_BYTES:
                    break
        except BaseException as error:
            self._reactor.soon(self._deliver)  # what this thread has taken from the socket
            self._party.garbled(error)
            raise

    def answer(self, message: object, descriptors: list[int] | None = None) -> None:
        """Answer the program's greeting. It must be the first message."""
        with suppress(OSError):
            socket.send_fds(self._connection, [b"."], descriptors or [], socket.MSG_NOSIGNAL)
        self.send(message)

    def close(self) -> None:
        """On the control thread, or after it has ended. What the socket cannot take is dropped."""
        if self._closed:
            return
        self._socket.close()
        self._closed = self.at_end = True
        loop, fd = self._reactor.loop, self._connection.fileno()
        if not loop.is_closed():
            loop.remove_reader(fd)
            loop.remove_writer(fd)
            if self._process is not None:
                loop.remove_reader(self._process)
        self._connection.close()
        if self._process is not None:
            os.close(self._process)

    def _start(self) -> None:
        if not self._closed:
            loop, guarded = self._reactor.loop, self._reactor.guarded
            loop.add_reader(self._connection.fileno(), guarded, self._read)
            if self._process is not None:
                loop.add_reader(self._process, guarded, self._gone)
            self._deliver()

    def _flush(self) -> None:
        """On the control thread: write what is left, now or when the socket has room."""
        if not self._closed:
            loop, fd = self._reactor.loop, self._connection.fileno()
            if self._socket.flush():
                loop.remove_writer(fd)
            else:
                loop.add_writer(fd, self._reactor.guarded, self._flush)

    def _read(self) -> None:
        self._receive()
        if self.at_end and not (self._hung_up or self._closed):
            if self._process is None:
                self._reactor.loop.call_later(self._grace, self._reactor.guarded, self._gone)
            self._hang_up()

    def _receive(self) -> int:
        """Return how many bytes have come."""
        if self.at_end or (data := self._socket.receive()) is None:
            return 0
        self.at_end = not data
        self._deliver(data)
        return len(data)

    def _deliver(self, data: bytes = b"") -> None:
        unread = self._unread
        try:
            self._unpacker.feed(data)
            unread.extend(self._unpacker)
        except Exception as error:
            self._unpacker = new_unpacker()
            self._party.garbled(error)
        while unread and not self._closed:
            try:
                self._party.received(unread[0])
            except Exception as error:
                self._party.garbled(error)
            unread.popleft()  # only now, so that an interruption loses none

    def _hang_up(self) -> None:
        if not (self._hung_up or self._closed):
            self._hung_up = self.at_end = True
            self._reactor.loop.remove_reader(self._connection.fileno())
            self._party.hung_up()

    def _gone(self) -> None:
        while self._receive():  # its last words
            pass
        self._hang_up()
        if not self._closed:
            if self._process is not None:
                self._reactor.loop.remove_reader(self._process)
            self._party.gone()


def new_unpacker() -> msgpack.Unpacker:
    """Return what finds the messages in a stream, where nothing gives their lengths."""
    return msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES)


def peer_ids(connection: socket.socket) -> tuple[int, int]:
    """Return the other side's process and user. The process is 0 if our namespace hides it."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", raw)
    return pid, uid


def _peer_process(connection: socket.socket) -> int | None:
    """Return a descriptor that is readable once the other side's process has ended, if possible."""
    with suppress(OSError):
        return connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)  # from Linux 6.5 on
    pid = peer_ids(connection)[0]
    if pid not in (0, os.getpid()):  # some sandboxes report the asker's own
        with suppress(OSError):
            return linux.pidfd_open(pid)
    return None
