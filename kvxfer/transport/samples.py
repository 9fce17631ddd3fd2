"""A test copy that writes nothing: both endpoints read the same places of the sender's memory.

The sender's engine may be writing its pool meanwhile. So the sender reads before and after the
receiver does, and a place counts against the mapping only if it stayed the same at the sender and
differed at the receiver, round after round.
"""

import zlib
from collections.abc import Callable, Sequence

from kvxfer.transport.base import Exchange, Unusable
from kvxfer.transport.threads import off_thread

Read = Callable[[Sequence[int], int], bytes]
"""Given addresses and a size, returns that many bytes from each, one after another."""

# Both endpoints choose the places, so these two numbers are part of the protocol.
_PLACES = 64
_PLACE_BYTES = 32
_ROUNDS = 16


class Samples:
    """Places that are spread over some regions, with the first and last bytes of each."""

    def __init__(self, addresses: Sequence[int], sizes: Sequence[int], read: Read) -> None:
        self._read, self._size = read, min(_PLACE_BYTES, *sizes)
        steps = max(1, _PLACES // len(sizes))
        self._places = [
            address + (size - self._size) * step // steps
            for address, size in zip(addresses, sizes, strict=True)
            for step in range(steps + 1)
        ]

    async def judge(self, exchange: Exchange) -> None:
        """The sender's half. Raises Unusable if the receiver sees other bytes."""
        suspects = set(range(len(self._places)))
        before = await self._sums()
        for _ in range(_ROUNDS):
            await exchange({"read": True})
            theirs = (await exchange({}))["sums"]
            after = await self._sums()
            suspects = {i for i in suspects if before[i] == after[i] != theirs[i]}
            if not suspects:
                await exchange({"read": False})
                return
            before = after
        raise Unusable("a test copy from the sender's memory gave other bytes")

    async def show(self, exchange: Exchange) -> None:
        """The receiver's half."""
        while (await exchange({}))["read"]:
            await exchange({"sums": await self._sums()})

    async def _sums(self) -> list[int]:
        data = await off_thread(lambda: self._read(self._places, self._size))
        return [zlib.crc32(data[at : at + self._size]) for at in range(0, len(data), self._size)]
