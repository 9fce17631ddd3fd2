"""Passing descriptors to a peer on this host, over a Unix socket with a name for a moment."""

import errno
import hmac
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from kvxfer.cache.hostmem import Mapping
from kvxfer.protocol.choice import OTHER_HOST, Code
from kvxfer.transport.base import Builder, Exchange, Unusable
from kvxfer.transport.threads import off_thread
from kvxfer.util import forks

T = TypeVar("T")
_PATIENCE_SECONDS = 20
_BACKLOG = 8


class FdPasser:
    """A Unix socket that only the authenticated peer can have connected to. Its calls block."""

    def __init__(self, connection: socket.socket, undo: ExitStack) -> None:
        self._undo = undo
        self.socket = undo.enter_context(connection.dup())
        self.socket.settimeout(_PATIENCE_SECONDS)
        forks.close_in_children(self.socket.fileno())

    async def run(self, work: Callable[[], T]) -> T:
        """Do all of the giving or taking, off the control thread."""
        return await off_thread(work, lambda: self.socket.shutdown(socket.SHUT_RDWR))

    def give(self, fd: int) -> None:
        """Pass a descriptor, and close ours."""
        try:
            socket.send_fds(self.socket, [b"."], [fd])
        finally:
            os.close(fd)

    def take(self) -> int:
        fds = receive_descriptors(self.socket, 1)
        if not fds:
            raise Unusable("the sender passed no descriptor")
        return fds[0]

    def take_mapping(self, *, writable: bool = False) -> Mapping:
        fd = self.take()
        try:
            mapping = Mapping(fd, writable=writable)
        finally:
            os.close(fd)
        self._undo.callback(mapping.close)
        return mapping


def receive_descriptors(connection: socket.socket, most: int) -> list[int]:
    """Read one byte, and return the descriptors that ride on it. The caller closes them."""
    _, fds, flags, _ = socket.recv_fds(connection, 1, most)
    if flags & socket.MSG_CTRUNC and len(fds) < most:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))  # the kernel drops the rest silently
    for fd in fds:
        os.set_inheritable(fd, False)
    return fds


async def meet(exchange: Exchange, builder: Builder) -> FdPasser:
    """Connect the two endpoints, or raise Unusable if they share no host and socket directory."""
    with ExitStack() as undo:
        ours = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        ours.setblocking(False)
        directory = undo.enter_context(short_path(builder.resources.network.socket_dir))
        if builder.sending:
            return await _admit(exchange, builder, ours, directory)
        invitation = await exchange({})
        if not re.fullmatch(r"kvxfer-[0-9a-f]{32}", invitation["socket"]):
            raise Unusable("the sender named no proper socket")
        try:
            ours.connect(f"{directory}/{invitation['socket']}")
        except FileNotFoundError:
            raise Unusable(OTHER_HOST, Code.OTHER_HOST) from None
        ours.send(invitation["token"][:16])
        await exchange({})
        return FdPasser(ours, builder.undo)


async def _admit(
    exchange: Exchange, builder: Builder, listener: socket.socket, directory: str
) -> FdPasser:
    name, token = f"kvxfer-{secrets.token_hex(16)}", secrets.token_bytes(16)
    path = f"{directory}/{name}"
    listener.bind(path)
    try:
        os.chmod(path, 0o666)  # the token decides, so containers may run as different users
        listener.listen(_BACKLOG)
        await exchange({"socket": name, "token": token})
        await exchange({})
    finally:
        os.unlink(path)
    for _ in range(_BACKLOG + 1):
        with suppress(BlockingIOError, ConnectionError), listener.accept()[0] as connection:
            if hmac.compare_digest(connection.recv(16, socket.MSG_DONTWAIT), token):
                return FdPasser(connection, builder.undo)
    raise Unusable("the receiver did not reach our socket")


@contextmanager
def short_path(directory: str) -> Iterator[str]:
    """A socket's path holds 107 bytes, so go through a descriptor of the directory."""
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
