"""Which transports an endpoint can use, and how two endpoints settle on the best that works."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from kvxfer.errors import SetupError, TransferError, printable
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol import choice
from kvxfer.protocol.choice import Code, Refusal, Side
from kvxfer.protocol.messages import Lost, Step
from kvxfer.settings import TRANSPORTS
from kvxfer.transport.base import Builder, Channel, Line, Resources, Transport, Unusable
from kvxfer.transport.cuda_ipc import CudaIpc
from kvxfer.transport.rdma.transport import Rdma
from kvxfer.transport.shm import Shm
from kvxfer.transport.tcp import Tcp
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks, descriptors

_MAKERS: dict[str, Callable[[Resources], Transport]] = {
    "tcp": Tcp,
    "shm": Shm,
    "cuda-ipc": CudaIpc,
    "rdma": Rdma,
}


@cache
def _boot_id() -> str:
    """Names this host, and is the same in all its containers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:  # a sandbox hides it, and it only decides a log line's level
        return secrets.token_hex()


class Transports:
    """An endpoint's transports. A named one works or raises; `auto` notes why others do not."""

    def __init__(self, resources: Resources, wanted: str) -> None:
        checks.choice("transport", wanted, TRANSPORTS)
        if wanted == "cuda-ipc" and resources.memory.gpu is None:
            raise ValueError(
                "transport 'cuda-ipc' needs a pool on a GPU, but this one is on the cpu"
            )
        self.resources = resources
        _boot_id()  # while descriptors are sure to be free
        self.usable: dict[str, Transport] = {}
        self.missing: dict[str, str] = {}
        try:
            for name, make in _MAKERS.items():
                if wanted not in ("auto", name):
                    self.missing[name] = f"it was set to {wanted}"
                    continue
                try:
                    self.usable[name] = make(resources)
                    if wanted == name:
                        self.usable[name].check()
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
    """One side of the building of one channel, and of its upkeep. Both take the same steps.

    `send` passes a message to the peer's `deliver`. Both are called on the control thread.
    """

    def __init__(
        self,
        number: int,
        transports: Transports,
        *,
        layout: LayoutMap,
        sending: bool,
        checksum: bool,
        dialed_host: str | None,
        send: Callable[[Step | Lost], None],
    ) -> None:
        self.number = number
        self.channel_ids: list[int] = []
        """The id of every channel tried so far, whose workers may post events before `run` ends."""
        self.verdict: choice.NoTransport | None = None
        """Set before the peer can reach the same one, which its `bye` tells only in words."""
        self._transports, self._layout, self._send = transports, layout, send
        self._new_builder = partial(
            Builder, sending=sending, checksum=checksum, dialed_host=dialed_host
        )
        self._inbox: asyncio.Queue[Step] = asyncio.Queue(64)
        self._losses: asyncio.Queue[Lost] = asyncio.Queue(4096)
        self._round = 0

    def deliver(self, message: Step | Lost) -> None:
        """Raises asyncio.QueueFull if the peer floods us."""
        if isinstance(message, Step):
            self._inbox.put_nowait(message)
        else:
            self._losses.put_nowait(message)

    def line(self, log: Callable[[int, str], None]) -> Line:
        """For the upkeep of the channel that `run` has returned."""
        return Line(self.number, self._exchange, self._next_round, self._send, self._losses, log)

    @contextmanager
    def _next_round(self) -> Iterator[None]:
        self._round += 1
        try:
            yield
        except _PeerGaveUp:
            raise
        except Exception as error:
            self._step(failed=str(error), code=Code.FAILED.value)
            raise

    async def run(self) -> Channel:
        """Return a channel that has passed a real copy, or raise `choice.NoTransport`.

        A lack of descriptors raises `limit` instead: it may pass, so it decides no transport.
        """
        ours, layout, refusals = self._transports, self._layout, []
        theirs = await self._exchange(
            {
                "usable": list(ours.usable),
                "missing": ours.missing,
                "host": _boot_id(),
                "mends": True,
            }
        )
        mends = theirs.get("mends") is True
        for name in choice.preference(layout):
            if name not in ours.usable:
                refusals.append(Refusal(name, Side.HERE, Code.NOT_OFFERED, ours.missing[name]))
            elif name not in theirs["usable"]:
                why = printable(theirs["missing"].get(name, "it is unknown"))
                refusals.append(Refusal(name, Side.PEER, Code.NOT_OFFERED, why))
            elif isinstance(tried := await self._try(name, mends), Refusal):
                refusals.append(tried)
            else:
                named = len(ours.usable) == 1 or len(theirs["usable"]) == 1
                same_host = theirs.get("host") == _boot_id()
                return replace(
                    tried,
                    transport=name,
                    merit=choice.merit(layout, name, tried.num_nics),
                    choice="named" if named else "auto",
                    explain=partial(choice.explain, named, refusals=refusals),
                    mends=mends and bool(tried.upkeep),
                    degraded=tried.degraded or choice.may_improve(refusals),
                    fell_back=not named and choice.fell_back(layout, name, same_host),
                )
        self.verdict = choice.NoTransport.of(refusals)
        # If the cause was the peer's death, this never returns, and the lost connection tells why.
        self._round += 1
        await self._exchange({})
        raise self.verdict

    async def _try(self, name: str, peer_mends: bool) -> Channel | Refusal:
        builder = self._new_builder(self._transports.resources, self._layout, peer_mends=peer_mends)
        self.channel_ids.append(builder.id)
        self._round += 1
        try:
            channel = await self._transports.usable[name].open(self._exchange, builder)
            await self._exchange({})
        except BaseException as error:
            why = str(error) if isinstance(error, Unusable | SetupError | OSError) else repr(error)
            code = error.code if isinstance(error, Unusable) else Code.FAILED
            shortage = None
            if isinstance(error, Exception) and not isinstance(error, _PeerGaveUp):
                # The CUDA driver and verbs do not say when that is why they failed.
                shortage = descriptors.shortage_behind(error) or descriptors.shortage()
                self._step(failed=shortage or why, code=code.value)
            await off_thread(builder.cleanup.close)
            if not isinstance(error, Exception):
                raise
            if shortage:
                raise TransferError("limit", f"cannot set up {name}: {shortage}") from None
            return Refusal(name, Side.BETWEEN, code, printable(why))
        return channel

    async def _exchange(self, ours: dict[str, Any]) -> dict[str, Any]:
        self._step(data=ours)
        while (theirs := await self._inbox.get()).round < self._round:
            continue  # left from a transport that we gave up on first
        if theirs.failed is not None:
            raise _PeerGaveUp(printable(theirs.failed), Code.read(theirs.code, theirs.failed))
        if theirs.data is None:
            raise ValueError("the peer's step has no data")
        return theirs.data

    def _step(self, **fields: Any) -> None:
        self._send(Step(channel=self.number, round=self._round, **fields))


class _PeerGaveUp(Unusable):
    pass
