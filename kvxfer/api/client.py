"""`kvxfer.attach`: a daemon's pool and its endpoint, for a program on the same host."""

import os
from collections.abc import Sequence
from pathlib import Path

from kvxfer.api.view import Receives, Sends
from kvxfer.attached.endpoint import AttachedEndpoint, attach_to
from kvxfer.cache.kvcache import KVCache
from kvxfer.util import checks


def attach(path: str | os.PathLike[str], timeout: float = 0) -> "Client":
    """Attach to the daemon that was started with `--socket path`.

    If there is none yet, keep trying for `timeout` seconds, and then raise SetupError.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must name the daemon's socket, not {path!r}")
    return attach_to(Path(path), _patience(timeout), lambda pool, end: Client(KVCache(pool), end))


class Client(Sends[AttachedEndpoint], Receives[AttachedEndpoint]):
    """A `Sender` if its daemon is a prefill, a `Receiver` if it is a decode, and an allocator.

    Make one with `attach`. It is thread-safe. `cache` is the daemon's whole pool, with no copy, and
    `address` is the daemon's. Touch and name only the blocks that this client has allocated. An id
    that another program has used at the same daemon fails as `duplicate`.

    When the daemon dies, transfers fail as `peer_lost` and `healthy` turns false. Close the client
    then, and attach again.
    """

    def __init__(self, cache: KVCache, endpoint: AttachedEndpoint) -> None:
        super().__init__(cache, lambda: endpoint, cache.memory.owner)  # which tensors hold too
        self.role = "prefill" if endpoint.sending else "decode"
        """`"prefill"` or `"decode"`. A call that belongs to the other role raises ValueError."""

    def allocate(self, num_blocks: int, timeout: float = 0) -> list[int]:
        """Take blocks, all or none. They hold whatever their last owner left.

        If the pool is full, wait in turn for up to `timeout` seconds, and then raise a
        TransferError whose reason is `limit`. More than the whole pool is a ValueError.
        """
        count = checks.integer("num_blocks", num_blocks, 0, self.cache.num_blocks)
        seconds = _patience(timeout)
        return self._endpoint.allocate(count, seconds) if count else []

    def free(self, blocks: Sequence[int]) -> None:
        """Give blocks back, once the work queued so far on the current CUDA stream is complete.

        If one is not this client's, or its transfer is not done, raise ValueError and free none.
        """
        self._endpoint.free(blocks)


def _patience(timeout: float) -> float:
    return 0.0 if timeout == 0 else checks.seconds("timeout", timeout)
