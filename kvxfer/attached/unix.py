"""The daemon's socket: who may open it, and the first exchange on it."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import msgspec

from kvxfer.attached import messages
from kvxfer.control.local_connection import new_unpacker, peer_ids
from kvxfer.errors import SetupError, printable
from kvxfer.protocol.codec import encode
from kvxfer.transport.fd_passing import receive_descriptors, short_path
from kvxfer.util.descriptors import FOR_AN_ENDPOINT, shortage, shortage_behind
from kvxfer.util.forks import close_in_children
from kvxfer.util.limits import MAX_PEERS

_MAX_DESCRIPTORS = 8


class NoDaemon(SetupError):
    """Nothing listens at the path, or it went away without an answer."""


class Greeted(NamedTuple):
    connection: socket.socket
    unpacker: msgpack.Unpacker
    """Holds whatever has followed the answer."""
    answer: Any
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


def greet(path: Path, wanted: type[messages.Message], timeout: float) -> Greeted:
    """Connect and ask for a `Welcome` or a `Report`.

    The caller closes the connection and the descriptors.
    """
    if why := shortage(FOR_AN_ENDPOINT if wanted is messages.Welcome else 2):
        raise SetupError(f"cannot open {path}: {why}")
    greeting = messages.Greeting(str(wanted.__struct_config__.tag), messages.VERSION)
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
            connection.sendall(encode(greeting))
            # The descriptors ride on one byte, ahead of the answer.
            for fd in (descriptors := receive_descriptors(connection, _MAX_DESCRIPTORS)):
                undo.callback(os.close, fd)
            while (answer := next(unpacker, None)) is None:
                if not (data := connection.recv(1 << 16)):
                    raise ConnectionResetError
                unpacker.feed(data)
            answer = msgspec.convert(answer, wanted | messages.Refused)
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
            why = shortage_behind(error) or error.strerror or str(error)
            raise SetupError(f"cannot open {path}: {why}") from None
        except (ValueError, msgpack.UnpackException):
            raise SetupError(f"what answers at {path} is no kvxfer daemon") from None
        if isinstance(answer, messages.Refused):
            raise SetupError(f"the daemon at {path} refuses: {printable(answer.message)}")
        undo.pop_all()
        return Greeted(connection, unpacker, answer, descriptors)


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
