"""What a transport is given, and what it builds."""

import asyncio
import itertools
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvxfer.cache.memory import Memory, View
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap, Overlap, Plane
from kvxfer.protocol.choice import Code, Mode
from kvxfer.protocol.messages import Lost
from kvxfer.settings import Network
from kvxfer.transport import tuning
from kvxfer.transport.progress_table import ProgressTable
from kvxfer.transport.threads import off_thread
from kvxfer.transport.workers import Workers

Exchange = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
"""Gives our data to the peer's call of the same, in private, and returns its data unchecked.

Both sides make the same number of calls. Raises Unusable once the peer has given up.
"""
_channel_ids = itertools.count(1)


class Unusable(Exception):
    """This transport does not work between these two endpoints. The message says why."""

    def __init__(self, why: str, code: Code = Code.FAILED) -> None:
        super().__init__(why)
        self.code = code


@dataclass(frozen=True)
class Resources:
    """What all channels of one endpoint share."""

    memory: Memory
    network: Network
    workers: Workers
    device: _core.Device | None
    progress_table: ProgressTable | None
    """Only an endpoint that sends has one."""
    listen_host: str | None
    copy_at_end: bool | None
    """None leaves it to each channel."""
    problems: dict[object, str] = field(default_factory=dict)
    """The endpoint is unhealthy while any thread keeps an entry here."""


@dataclass(frozen=True)
class Line:
    """How a channel's upkeep talks to the peer's, on the control thread."""

    channel: int
    """Its number on the connection."""
    exchange: Exchange
    next_round: Callable[[], AbstractContextManager[None]]
    """An exception in its block also ends the peer's, and leaves the two in step."""
    send: Callable[[Lost], None]
    losses: asyncio.Queue[Lost]
    """The peer's, and those that our own workers report."""
    log: Callable[[int, str], None]


class Upkeep(ABC):
    """Lets a channel outlive its paths."""

    @abstractmethod
    def describe(self) -> str:
        """Stands in for the channel's `detail`."""

    @abstractmethod
    async def run(self, line: Line) -> None:
        """Replace paths, in step with the peer, until cancelled. An exception ends the channel."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Channel:
    """One side of the data path between a sender and a receiver."""

    id: int
    """Names it in the events of `native`."""
    mode: Mode
    sending: bool
    checksum: bool
    native: _core.Channel
    cleanup: ExitStack
    detail: str
    """How it works, for people: which NICs, or how GPU memory is reached."""
    peer_doorbell: int = 0
    """At a sender whose peer pulls: the one in our progress table on which that peer waits."""
    peer_slots: int = 0
    """How many slots a pulling receiver finds in the sender's progress table."""
    control_socket: socket.socket | None = None
    """A private Unix socket to the peer, idle once the channel is built."""
    nics: Sequence[str] = ()
    """Our NIC for each path, in the order of `native.counters()`; or empty."""
    num_nics: int = 0
    """How many are in use, at both endpoints together."""
    degraded: bool = False
    """A new channel might be better, so one is tried from time to time."""
    upkeep: Upkeep | None = None

    # The negotiation adds these.
    transport: str = ""
    merit: tuple[int, int] = (0, 0)
    choice: str = ""
    """`named` or `auto`."""
    explain: Callable[[str], str] = str
    """Adds to a `detail` why this transport was chosen."""
    mends: bool = False
    """Both sides run its `upkeep`. Otherwise it ends with the first of its paths."""
    fell_back: bool = False
    """`auto` had to take a slower transport than suits where the two pools are."""

    @property
    def why(self) -> str:
        return self.explain(self.upkeep.describe() if self.upkeep else self.detail)

    async def close(self) -> None:
        """When this returns, neither side's workers touch our pool through the channel.

        Its buffers are freed. `native` still has its counters, and its other calls are harmless.
        """
        await off_thread(self.cleanup.close)


class Builder:
    """One try to build one channel. If it fails, closing `cleanup` undoes it."""

    def __init__(
        self,
        resources: Resources,
        layout: LayoutMap,
        *,
        sending: bool,
        checksum: bool = False,
        dialed_host: str | None = None,
        peer_mends: bool = False,
    ) -> None:
        self.id = next(_channel_ids)
        self.resources, self.layout = resources, layout
        self.sending, self.checksum = sending, checksum
        self.dialed_host = dialed_host
        """The peer's IP address if we dialed it; None if it dialed us."""
        self.peer_mends = peer_mends
        """Unlike the first release, it can replace the paths of an open channel."""
        self.copy_at_end = bool(resources.copy_at_end)
        self.cleanup = ExitStack()
        self.undo = self.cleanup.enter_context(ExitStack())
        """Closed after the paths have stopped. From then on the peer must not reach our pool."""

    def build(
        self,
        mode: Mode,
        numbers: _core.Tuning,
        detail: str = "",
        *,
        peer_addresses: Sequence[int] | None = None,
        peer_progress: _core.ProgressWatch | None = None,
        **fields: Any,
    ) -> Channel:
        """Make the channel, with any other `fields` of it, and still without paths.

        `peer_addresses` says where workers find each of the peer's regions, if they address both
        pools. `peer_progress` is a pulling receiver's watch on the sender's progress table.
        """
        workers, both_sides = self.resources.workers, peer_addresses is not None
        layers = self._layers(peer_addresses)
        slicer = _core.Slicer(layers, both_sides, numbers, self.sending, self.copy_at_end)
        watch = workers.watch if self.sending else peer_progress
        native = _core.Channel(self.id, slicer, self.checksum, workers.pool, watch)
        self.cleanup.callback(native.close)
        fields |= {"id": self.id, "sending": self.sending, "checksum": self.checksum}
        return Channel(mode=mode, native=native, cleanup=self.cleanup, detail=detail, **fields)

    async def build_stream(
        self, detail: str, pipes: Iterable[_core.Pipe], **fields: Any
    ) -> Channel:
        """As `build`, with a path for frames on each socket or ring."""
        if staged := self.resources.device is not None:
            detail += ", GPU memory staged through pinned buffers"
        numbers = tuning.stream(self.layout, sending=self.sending, staged=staged)
        channel = self.build(Mode.STREAM, numbers, detail, **fields)
        for pipe in pipes:
            channel.native.add(await off_thread(partial(_core.stream_path, channel.native, pipe)))
        return channel

    def _layers(self, theirs: Sequence[int] | None) -> list[_core.Layer]:
        """Return the layout map's layers, with addresses in place of regions and offsets."""
        ours = self.resources.memory.addresses
        src, dst = (ours, theirs) if self.sending else (theirs, ours)

        def at(starts: Sequence[int] | None, view: View) -> int:
            return 0 if starts is None else starts[view.region] + view.offset

        def native(plane: Plane, overlap: Overlap) -> _core.Plane:
            a, b = (_core.Strides(v.block, v.row, v.head, v.item) for v in (plane.src, plane.dst))
            head_outer = plane.dst.head > plane.dst.row
            sizes = plane.heads, plane.items, plane.item_bytes, head_outer
            steps = overlap.interleaving.src_step, overlap.interleaving.dst_step
            source, target = (
                _core.Number[group.dtype if overlap.narrows else "unchanged"]
                for group in (overlap.src, overlap.dst)
            )
            shape = _core.Shape(a, b, *sizes, *steps, source, target)
            return _core.Plane(at(src, plane.src), at(dst, plane.dst), shape, plane.scale)

        overlaps = self.layout.overlaps
        return [
            _core.Layer(
                layer.overlap,
                layer.watermark,
                [native(plane, overlaps[layer.overlap]) for plane in layer.planes],
            )
            for layer in self.layout.layers
        ]


class Transport(ABC):
    """One way to move bytes. Its constructor raises SetupError if this endpoint cannot use it."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @abstractmethod
    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        """Build a channel, in step with the peer, and prove it by a real copy.

        This runs on the control thread, so anything slow goes through `off_thread`. Put all that
        needs undoing on `builder.undo` at once. Any exception makes the transport unusable for
        this peer; raise Unusable where you can say why.
        """

    def check(self) -> None:  # noqa: B027
        """Raise SetupError if it could not be used just now. Only a named one must pass."""

    def close(self) -> None:  # noqa: B027
        """Release what the constructor took. All channels are closed by now."""
