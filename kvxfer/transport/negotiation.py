"""Which transports an end can use, and how two ends settle on the best that works."""

import asyncio
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from kvxfer.errors import SetupError, TransferError, printable
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.settings import TRANSPORTS
from kvxfer.transport.base import Channel, Resources, Transport, Unusable
from kvxfer.transport.cuda_ipc import CudaIpc
from kvxfer.transport.shm import Shm
from kvxfer.transport.tcp import Tcp
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks


def _rdma(local: Resources) -> Transport:
    from kvxfer.transport.rdma import Rdma

    return Rdma(local)


_MAKERS: dict[str, Callable[[Resources], Transport]] = {
    "tcp": Tcp,
    "shm": Shm,
    "cuda-ipc": CudaIpc,
    "rdma": _rdma,
}


def preference(layout: LayoutMap) -> tuple[str, ...]:
    """Best first. With a GPU pool, shm means staging and two more copies."""
    if layout.src.on_gpu or layout.dst.on_gpu:
        return ("cuda-ipc", "rdma", "shm", "tcp")
    return ("shm", "rdma", "tcp")


def fell_back(layout: LayoutMap, chosen: str, same_host: bool) -> bool:
    """Whether a transport is slower than the one that suits where the two pools are."""
    nearby = "cuda-ipc" if layout.src.on_gpu and layout.dst.on_gpu else "shm"
    order = preference(layout)
    return order.index(chosen) > order.index(nearby if same_host else "rdma")


@cache
def _boot_id() -> str:
    """Names this host, and is the same in all its containers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:  # a sandbox hides it, and it only decides a log line's level
        return secrets.token_hex()


class Transports:
    """An end's transports. A named one works or raises; `auto` notes why any other does not."""

    def __init__(self, local: Resources, wanted: str) -> None:
        checks.choice("transport", wanted, TRANSPORTS)
        if wanted == "cuda-ipc" and local.memory.gpu is None:
            raise ValueError(
                "transport 'cuda-ipc' needs a pool on a GPU, but this one is on the cpu"
            )
        self.usable: dict[str, Transport] = {}
        self.missing: dict[str, str] = {}
        try:
            for name, make in _MAKERS.items():
                if wanted not in ("auto", name):
                    self.missing[name] = f"it was set to {wanted}"
                    continue
                try:
                    self.usable[name] = make(local)
                except SetupError as error:
                    if wanted == name or name == "tcp":  # tcp fails only for a port in use
                        raise
                    self.missing[name] = str(error)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for transport in self.usable.values():
            transport.close()


class Negotiation:
    """One end of the building of one channel. Both ends run the same steps; this is the `Talk`."""

    def __init__(
        self,
        number: int,
        transports: Transports,
        dialed_host: str | None,
        send: Callable[[dict[str, Any]], None],
    ) -> None:
        self.number = number
        self.dialed_host = dialed_host
        self.inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue(64)
        self._transports = transports
        self._send = send
        self._round = 0

    async def swap(self, ours: dict[str, Any]) -> dict[str, Any]:
        self._step(data=ours)
        while (theirs := await self.inbox.get())["round"] < self._round:
            continue  # left from a transport that we gave up on first
        if "failed" in theirs:
            raise _PeerGaveUp(printable(theirs["failed"]))
        return dict(theirs["data"])

    async def run(self, layout: LayoutMap, new_channel: Callable[[], Channel]) -> Channel:
        """Return a channel that has passed a real copy, or raise a `transport` error."""
        ours = self._transports
        theirs = await self.swap(
            {"usable": list(ours.usable), "missing": ours.missing, "host": _boot_id()}
        )
        passed_over = []
        for name in preference(layout):
            if name not in ours.usable:
                passed_over.append(f"{name}: here, {ours.missing[name]}")
            elif name not in theirs["usable"]:
                why = printable(theirs["missing"].get(name, "it is unknown"))
                passed_over.append(f"{name}: at the peer, {why}")
            else:
                try:
                    channel = await self._try(name, new_channel())
                except Unusable as error:
                    passed_over.append(f"{name}: {error}")
                    continue
                named = len(ours.usable) == 1 or len(theirs["usable"]) == 1
                reasons = ["as asked"] if named else ["the best that passed a test copy"]
                reasons += [channel.detail] + [f"not {why}" for why in passed_over if not named]
                channel.transport, channel.why = name, "; ".join(reasons)
                channel.choice = "named" if named else "auto"
                same_host = theirs.get("host") == _boot_id()
                channel.fell_back = not named and fell_back(layout, name, same_host)
                return channel
        # If the cause was the peer's death, this never returns, and the link's end tells why.
        self._round += 1
        await self.swap({})
        raise TransferError("transport", "no transport works. " + "; ".join(passed_over))

    async def _try(self, name: str, channel: Channel) -> Channel:
        self._round += 1
        try:
            await self._transports.usable[name].open(self, channel)
            await self.swap({})
        except BaseException as error:
            why = str(error) if isinstance(error, Unusable | SetupError | OSError) else repr(error)
            if isinstance(error, Exception) and not isinstance(error, _PeerGaveUp):
                self._step(failed=why)
            await close_channel(channel)
            if isinstance(error, Exception):
                raise Unusable(printable(why)) from error
            raise
        return channel

    def _step(self, **fields: Any) -> None:
        self._send({"type": "step", "channel": self.number, "round": self._round, **fields})


class _PeerGaveUp(Unusable):
    pass


async def close_channel(channel: Channel) -> None:
    """When this returns, neither our lanes nor the peer's touch the pool through the channel."""

    def close() -> None:
        channel.stop_lanes()
        channel.resources.close()

    await off_thread(close)
