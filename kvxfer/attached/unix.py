"""The daemon's socket: who may open it, and the first exchange on it."""

import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgpack

from kvxfer.errors import SetupError, printable
from kvxfer.protocol.wire import Message, encode
from kvxfer.transport.fd_passing import short_path
from kvxfer.util.forks import close_in_children
from kvxfer.util.limits import MAX_MESSAGE_BYTES, MAX_PEERS

VERSION = 1
"""Of the messages and of the board's format. Both sides must have the same."""
_MAX_DESCRIPTORS = 8
_SO_PEERPIDFD = 77


class NoDaemon(SetupError):
    """Nothing listens at the path, or it went away without an answer."""


class Greeting(NamedTuple):
    connection: socket.socket
    unpacker: msgpack.Unpacker
    """Holds whatever has followed the answer."""
    answer: Message
    descriptors: list[int]


@contextmanager
def listen(path: Path) -> Iterator[socket.socket]:
    """Listen at a file that only this user can open, in place of one that a dead daemon left."""
    with ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        close_in_children(listener.fileno())
        try:
            name = f"{undo.enter_context(short_path(str(path.parent)))}/{path.name}"
            _remove_stale(path, name)
            listener.bind(name)
            undo.callback(_remove_own, name, os.lstat(name))
            os.chmod(name, 0o600)  # in time, as nobody can connect before `listen`
            listener.listen(MAX_PEERS)
        except OSError as error:
            raise SetupError(f"cannot serve --socket {path}: {error.strerror or error}") from None
        listener.setblocking(False)
        yield listener


def greet(path: Path, request: str, timeout: float) -> Greeting:
    """Connect and make the first request. The caller closes the connection and the descriptors."""
    with ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        close_in_children(connection.fileno())
        connection.settimeout(timeout)
        unpacker = new_unpacker()
        try:
            with short_path(str(path.parent)) as directory:
                connection.connect(f"{directory}/{path.name}")
            if peer_ids(connection)[1] != os.geteuid():
                raise PermissionError
            connection.sendall(encode({"type": request, "version": VERSION}))
            # The descriptors ride on one byte, ahead of the answer.
            _, descriptors, _, _ = socket.recv_fds(connection, 1, _MAX_DESCRIPTORS)
            for fd in descriptors:
                undo.callback(os.close, fd)
                os.set_inheritable(fd, False)
            while (answer := next(unpacker, None)) is None:
                if not (data := connection.recv(1 << 16)):
                    raise ConnectionResetError
                unpacker.feed(data)
        except (FileNotFoundError, ConnectionError):
            raise NoDaemon(
                f"no daemon serves {path}: start `kvxfer decode` or `kvxfer prefill` with"
                f" `--socket {path}`"
            ) from None
        except PermissionError:
            raise SetupError(f"{path} is another user's: run as the daemon's user") from None
        except TimeoutError:
            raise SetupError(f"the daemon at {path} did not answer in {timeout:g} s") from None
        except OSError as error:
            raise SetupError(f"cannot open {path}: {error.strerror or error}") from None
        except (ValueError, msgpack.UnpackException):
            answer = None
        if not isinstance(answer, dict) or answer.get("type") not in (request, "refused"):
            raise SetupError(f"what answers at {path} is no kvxfer daemon")
        if answer["type"] == "refused":
            raise SetupError(f"the daemon at {path} refuses: {printable(answer['message'])}")
        undo.pop_all()
        return Greeting(connection, unpacker, answer, descriptors)


def new_unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES)


def peer_ids(connection: socket.socket) -> tuple[int, int]:
    """Return the other side's process and user. The process is 0 if our namespace hides it."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", raw)
    return pid, uid


def peer_process(connection: socket.socket) -> int | None:
    """Return a descriptor that is readable once the other side's process has ended, if possible."""
    with suppress(OSError):
        return connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)  # from Linux 6.5 on
    pid = peer_ids(connection)[0]
    if pid not in (0, os.getpid()):  # some sandboxes report the asker's own
        with suppress(OSError, AttributeError):
            return os.pidfd_open(pid)
    return None


def _remove_stale(path: Path, name: str) -> None:
    try:
        mode = os.lstat(name).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise SetupError(f"cannot serve --socket {path}: it exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(name)
        except ConnectionRefusedError:
            return os.unlink(name)
        except BlockingIOError:  # it listens, and is behind
            pass
    raise SetupError(f"cannot serve --socket {path}: a running process serves it already")


def _remove_own(name: str, ours: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(os.lstat(name), ours):
            os.unlink(name)
