"""`kvxfer.attach`: a daemon's pool and its end, for a program on the same host."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from kvxfer.api.receiver import check_expect
from kvxfer.api.sender import check_send
from kvxfer.attached import unix
from kvxfer.attached.endpoint import Attachment
from kvxfer.attached.pool import map_host, map_pool
from kvxfer.cache.kvcache import KVCache
from kvxfer.endpoint.local import read_addresses
from kvxfer.endpoint.transfer import Offer, Transfer, leases_of, take_all, wait_for_all
from kvxfer.errors import TransferError, printable
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.wire import Tag, encode
from kvxfer.util import checks

_STARTUP_SECONDS = 120  # a daemon has its socket before it has torch and its pool


def attach(path: str | os.PathLike[str], timeout: float = 0) -> "Client":
    """Attach to the daemon that was started with `--socket path`.

    If there is none yet, keep trying for `timeout` seconds. Raises SetupError.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must name the daemon's socket, not {path!r}")
    deadline = time.monotonic() + _patience(timeout)
    while True:
        try:
            hello = unix.greet(Path(path), "attach", max(timeout, _STARTUP_SECONDS))
            break
        except unix.NoDaemon:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)
    descriptors = iter(hello.descriptors)
    try:
        memory = map_pool(hello.answer["pool"], descriptors.__next__)
        attachment = Attachment(Path(path), hello, memory, [map_host(fd) for fd in descriptors])
    except BaseException:
        for fd in descriptors:
            os.close(fd)
        with hello.connection, suppress(OSError):
            hello.connection.sendall(encode({"type": "leave"}))
        raise
    return Client(KVCache(memory), hello.answer["role"], hello.answer["address"], attachment)


class Client:
    """A `Sender` if the daemon is a prefill, a `Receiver` if it is a decode; and an allocator.

    Make one with `attach`. Thread-safe. Calls that the two ends have mean the same here, and may
    name only blocks that this client has allocated. When the daemon dies, transfers fail as
    `peer_lost` and `healthy` turns false: close the client, and attach again.
    """

    def __init__(
        self, cache: KVCache, role: str, address: str | None, attachment: Attachment
    ) -> None:
        self.cache = cache
        """The daemon's whole pool, with no copy. Touch only your own blocks."""
        self.role = role
        """`"prefill"` or `"decode"`."""
        self.address = address
        """Where peers reach the daemon, as "host:port"; None if it does not listen."""
        self._pool, self._attachment = cache.memory.placement, attachment

    def allocate(self, num_blocks: int, timeout: float = 0) -> list[int]:
        """Take blocks, all or none. They hold whatever their last owner left.

        If the pool is full, wait in turn for up to `timeout` seconds, then raise a TransferError
        whose reason is `limit`. More than the whole pool is a ValueError.
        """
        count = checks.integer("num_blocks", num_blocks, 0, self.cache.num_blocks)
        seconds = _patience(timeout)
        return self._attachment.allocate(count, seconds) if count else []

    def free(self, blocks: Sequence[int]) -> None:
        """Give blocks back, as of this point of the current CUDA stream.

        If one is not this client's, or its transfer is not done, raise ValueError and free none.
        """
        self._attachment.free(blocks)

    def send(
        self,
        id: str,
        to: str | Sequence[str] | None = None,
        blocks: Blocks | None = None,
        num_tokens: int | None = None,
        timeout: float = 30,
        *,
        tag: Tag = None,
        upto: int | None = None,
        has_payload: bool = False,
    ) -> Transfer:
        """See `Sender.send`. An id that another program has used here fails as `duplicate`."""
        self._needs("prefill", "send")
        arguments = id, to, blocks, num_tokens, timeout, tag, upto, has_payload
        return self._attachment.send(check_send(self._pool, bool(self.address), *arguments))

    def ready(self, layer: int, transfers: Iterable[Transfer]) -> None:
        """See `Sender.ready`. It writes to shared memory, and sends the daemon no message."""
        self._needs("prefill", "ready")
        self._attachment._announce(layer, leases_of(transfers))

    def expect(
        self,
        id: str,
        blocks: Blocks,
        num_tokens: int,
        skip_tokens: int = 0,
        timeout: float = 30,
        *,
        tag: Tag = None,
        source: str | Sequence[str] | None = None,
    ) -> Transfer:
        """See `Receiver.expect`. An id that another program has used here fails as `duplicate`."""
        self._needs("decode", "expect")
        arguments = id, blocks, num_tokens, skip_tokens, timeout, tag, source
        return self._attachment.expect(check_expect(self._pool, True, *arguments))

    def offers(self) -> list[Offer]:
        """Ask the daemon for the sends that no program expects yet, oldest first."""
        self._needs("decode", "offers")
        try:
            return [Offer(*offer) for offer in self._attachment.call("offers")]
        except TransferError:
            if self.healthy:
                raise
            return []

    def reject(self, id: str, why: str = "", *, source: str | Sequence[str] | None = None) -> None:
        """See the two ends' `reject`. It does nothing to another program's transfer."""
        checks.transfer_id(id)
        if addresses := read_addresses("source", source):
            self._needs("decode", "source")
        self._attachment.tell("reject", id=id, why=printable(why) if why else "", source=addresses)

    def finished(self) -> list[Transfer]:
        """Return, without blocking, each of this client's transfers that has ended, once."""
        return take_all(self._attachment.finished)

    def connect(self, address: str, timeout: float = 30) -> dict[str, Any]:
        """Have the daemon open a link now, and return its entry of `status()`."""
        seconds = checks.seconds("timeout", timeout)
        (address,) = read_addresses("address", address)
        return dict(self._attachment.call("connect", seconds, address=address, seconds=seconds))

    def status(self) -> dict[str, Any]:
        """Return the whole daemon's peers, transfers, pool and programs, as data fit for JSON."""
        return dict(self._attachment.call("status"))

    @property
    def healthy(self) -> bool:
        """False once the daemon has gone, the device has failed, or the client is closed."""
        return self._attachment.failure is None

    @property
    def draining(self) -> bool:
        return self._attachment.refusal is not None

    def drain(self, timeout: float = 30) -> bool:
        """Refuse new transfers, wait for this client's, and return whether all have ended."""
        seconds, error = checks.patience(timeout), TransferError("closed", "the end is draining")
        return wait_for_all(self._attachment.refuse_new(error), seconds)

    def close(self) -> None:
        """Fail what is in flight, wait for the GPU, and free all of this client's blocks.

        The tensors stay mapped, but from here on their blocks are other programs'.
        """
        self._attachment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _needs(self, role: str, what: str) -> None:
        if self.role != role:
            raise ValueError(f"`{what}` needs a {role} daemon, but this one is a {self.role}")


def _patience(timeout: float) -> float:
    return 0.0 if timeout == 0 else checks.seconds("timeout", timeout)
