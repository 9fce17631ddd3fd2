"""Messages between a daemon and one program, and the news that the other has ended."""

import os
import socket
import struct
from contextlib import suppress
from typing import Any, Protocol

import msgpack

from kvxfer.control.reactor import Reactor
from kvxfer.protocol.codec import encode
from kvxfer.util.limits import MAX_MESSAGE_BYTES

_SO_PEERPIDFD = 77
_READ_BYTES = 1 << 16
_UNWATCHED_GPU_SECONDS = 5.0


class Party(Protocol):
    """One side of a local connection. Each call comes on the control thread, under the lock."""

    def received(self, message: Any) -> None:
        """The message is an unchecked map."""

    def garbled(self, error: Exception) -> None:
        """What came is no message, or `received` raised this."""

    def hung_up(self) -> None:
        """No more will come. The other process's GPU work may still be running."""

    def gone(self) -> None:
        """The other process can touch the pool no more. `hung_up` has come first."""


class LocalConnection:
    """Never blocks. Any thread that holds the lock may call it, but for `flush` and `close`."""

    def __init__(
        self,
        reactor: Reactor,
        connection: socket.socket,
        party: Party,
        on_gpu: bool,
        unpacker: msgpack.Unpacker | None = None,
    ) -> None:
        connection.setblocking(False)
        self._reactor, self._connection, self._party = reactor, connection, party
        self._unpacker = new_unpacker() if unpacker is None else unpacker
        self._process = _peer_process(connection)
        # A socket closes before a GPU's context does. Where the kernel cannot say when the process
        # has ended, we can only give it time.
        self._grace = _UNWATCHED_GPU_SECONDS if on_gpu else 0.0
        self._unsent = bytearray()
        self._hung_up = self._closed = False
        reactor.soon(self._start)

    @property
    def clogged(self) -> bool:
        """The other side has long stopped reading, so nothing that can be refused may be added."""
        return len(self._unsent) > MAX_MESSAGE_BYTES

    def send(self, message: object) -> None:
        waiting = bool(self._unsent)
        self._unsent += encode(message)
        if not waiting and not self._write():
            self._reactor.soon(self.flush)

    def flush(self) -> None:
        """On the control thread: write what is left, now or when the socket has room."""
        if not self._closed:
            loop, fd = self._reactor.loop, self._connection.fileno()
            if self._write():
                loop.remove_writer(fd)
            else:
                loop.add_writer(fd, self._reactor.guarded, self.flush)

    def answer(self, message: object, descriptors: list[int] | None = None) -> None:
        """Answer the program's greeting. It must be the first message."""
        with suppress(OSError):
            socket.send_fds(self._connection, [b"."], descriptors or [], socket.MSG_NOSIGNAL)
        self.send(message)

    def close(self) -> None:
        """On the control thread, or after it has ended. What the socket cannot take is dropped."""
        if self._closed:
            return
        self._write()
        self._closed = True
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

    def _write(self) -> bool:
        """Return whether nothing is left."""
        try:
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return False
        except OSError:  # reading finds out why
            self._unsent.clear()
        return True

    def _read(self) -> bool:
        """Return whether there may be more."""
        if self._hung_up or self._closed:
            return False
        try:
            data = self._connection.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._deliver(data)
        else:
            if self._process is None:
                self._reactor.loop.call_later(self._grace, self._reactor.guarded, self._gone)
            self._hang_up()
        return bool(data)

    def _deliver(self, data: bytes = b"") -> None:
        try:
            self._unpacker.feed(data)
            messages = list(self._unpacker)
        except Exception as error:
            self._unpacker = new_unpacker()
            return self._party.garbled(error)
        for message in messages:
            if self._closed:
                return
            try:
                self._party.received(message)
            except Exception as error:
                self._party.garbled(error)

    def _hang_up(self) -> None:
        if not (self._hung_up or self._closed):
            self._hung_up = True
            self._reactor.loop.remove_reader(self._connection.fileno())
            self._party.hung_up()

    def _gone(self) -> None:
        while self._read():  # its last words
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
        with suppress(OSError, AttributeError):
            return os.pidfd_open(pid)
    return None
