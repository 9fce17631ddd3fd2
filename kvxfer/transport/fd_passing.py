"""Passing descriptors to a peer on this host, over a Unix socket with a name for a moment."""

import hmac
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from kvxfer.cache.hostmem import Mapping
from kvxfer.transport.base import Channel, Talk, Unusable
from kvxfer.transport.threads import off_thread
from kvxfer.util import forks

T = TypeVar("T")
_PATIENCE_SECONDS = 20
_BACKLOG = 8


class Handover:
    """A connection that only the link's peer can be at the other end of. Its calls block."""

    def __init__(self, connection: socket.socket, channel: Channel) -> None:
        self._connection = channel.connection = channel.resources.enter_context(connection.dup())
        self._connection.settimeout(_PATIENCE_SECONDS)
        forks.close_in_children(self._connection.fileno())

    async def run(self, work: Callable[[], T]) -> T:
        """Do all of the giving or taking, off the control thread."""
        return await off_thread(work, lambda: self._connection.shutdown(socket.SHUT_RDWR))

    def give(self, fd: int) -> None:
        """Pass a descriptor, and close ours."""
        try:
            socket.send_fds(self._connection, [b"."], [fd])
        finally:
            os.close(fd)

    def take(self) -> int:
        _, fds, _, _ = socket.recv_fds(self._connection, 1, 1)
        if not fds:
            raise Unusable("the sender passed no descriptor")
        os.set_inheritable(fds[0], False)
        return fds[0]

    def take_mapping(self, resources: ExitStack, *, writable: bool = False) -> Mapping:
        fd = self.take()
        try:
            mapping = Mapping(fd, writable=writable)
        finally:
            os.close(fd)
        resources.callback(mapping.close)
        return mapping


async def meet(talk: Talk, channel: Channel) -> Handover:
    """Connect the two ends, or raise Unusable if they share no host and socket directory."""
    local = channel.local
    with ExitStack() as undo:
        endpoint = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        endpoint.setblocking(False)
        directory = undo.enter_context(_short_path(local.network.socket_dir))
        if local.sending:
            return await _admit(talk, channel, endpoint, directory)
        invitation = await talk.swap({})
        if not re.fullmatch(r"kvxfer-[0-9a-f]{32}", invitation["socket"]):
            raise Unusable("the sender named no proper socket")
        try:
            endpoint.connect(f"{directory}/{invitation['socket']}")
        except FileNotFoundError:
            raise Unusable("the peer is on another host, or has another socket_dir") from None
        endpoint.send(invitation["token"][:16])
        await talk.swap({})
        return Handover(endpoint, channel)


async def _admit(talk: Talk, channel: Channel, listener: socket.socket, directory: str) -> Handover:
    name, token = f"kvxfer-{secrets.token_hex(16)}", secrets.token_bytes(16)
    path = f"{directory}/{name}"
    listener.bind(path)
    try:
        os.chmod(path, 0o666)  # the token decides, so containers may run as different users
        listener.listen(_BACKLOG)
        await talk.swap({"socket": name, "token": token})
        await talk.swap({})
    finally:
        os.unlink(path)
    for _ in range(_BACKLOG + 1):
        with suppress(OSError), listener.accept()[0] as connection:
            if hmac.compare_digest(connection.recv(16, socket.MSG_DONTWAIT), token):
                return Handover(connection, channel)
    raise Unusable("the receiver did not reach our socket")


@contextmanager
def _short_path(directory: str) -> Iterator[str]:
    """A socket's path holds 107 bytes, so go through a descriptor of the directory."""
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
