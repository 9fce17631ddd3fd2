"""What a transport is given, and what it builds."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from kvxfer.cache.memory import Memory
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.settings import Network
from kvxfer.transport.progress_table import ProgressTable


class Unusable(Exception):
    """This transport does not work between these two ends. The message says why."""


@dataclass(frozen=True)
class Resources:
    """One end's resources."""

    memory: Memory
    network: Network
    outbox: _core.EventQueue
    device: _core.Device | None
    board: ProgressTable | None
    """A sender's."""
    listen_host: str | None
    copy_at_end: bool | None
    """None leaves it to each channel."""

    @property
    def sending(self) -> bool:
        return self.board is not None


class Talk(Protocol):
    """The private, authenticated conversation in which two ends build a channel."""

    dialed_host: str | None
    """The peer's IP address if we dialed it; None if it dialed us."""

    async def swap(self, ours: dict[str, Any]) -> dict[str, Any]:
        """Give the peer's call of `swap` our data, and return its, which is unchecked.

        Both ends make the same number of calls. Raises Unusable once the peer has given up.
        """


class Channel:
    """One end of the data path of a link. A transport's `open` fills it in."""

    def __init__(
        self, channel_id: int, local: Resources, layout: LayoutMap, checksum: bool
    ) -> None:
        self.id = channel_id
        self.local = local
        self.layout = layout
        self.checksum = checksum
        self.native: _core.Channel
        self.resources = ExitStack()
        """Closed after the lanes have stopped. From then on the peer must not reach our pool."""
        self.transport = ""
        self.detail = ""
        """How it works, for people: which NICs, or how GPU memory is reached."""
        self.pulled = False
        """The receiver reads the sender's pool and board by itself."""
        self.remote_writes = False
        """The sender writes the receiver's pool, until it has drained or is cut off."""
        self.degraded = False
        """A new channel might get more lanes, so one is tried from time to time."""
        self.nics: list[str] = []
        """Our device for each lane, in the order in which they were added; or empty."""
        self.width = 0
        """NICs in use at both ends. The wider of two channels is kept."""
        self.number = 0
        """Names it on the link."""
        self.is_open = False
        self.choice = ""
        """`named` or `auto`."""
        self.why = ""
        """Why this transport was chosen, and `detail`."""
        self.fell_back = False
        """`auto` had to take a slower transport than suits where the two pools are."""
        self.copy_at_end = bool(local.copy_at_end)
        self.bell = local.board.take_bell(self.resources) if local.board else 0
        self.peer_slots = 0
        """How many slots a pulling receiver finds on the sender's board."""
        self.pulled_bytes = 0
        """What a pulling receiver has acknowledged."""
        self.peer_bell: int | None = None
        """The bell on our board that a pulling receiver waits on."""
        self.connection: socket.socket | None = None
        """A private Unix socket to the peer, idle once the channel is built."""

    @property
    def any_gpu(self) -> bool:
        return self.layout.src.on_gpu or self.layout.dst.on_gpu

    def build(
        self,
        *,
        peer_addresses: Sequence[int] | None = None,
        peer_board: tuple[_core.ProgressTable, int] | None = None,
        pack_below: int = 0,
        direct_bytes: int,
        packed_bytes: int = 0,
        spin_ns: int = 0,
        inline_bytes: int = 0,
    ) -> _core.Channel:
        """Make the native channel, still without lanes; `Tuning` in channel.h has the policy.

        `peer_addresses` says where lanes find each of the peer's regions, if they address both
        pools. `peer_board` is a pulling receiver's mapping of the sender's board, and its bell.
        """
        local, layout = self.local, self.layout
        src, dst = local.memory.addresses, peer_addresses
        sides = (src, dst) if local.sending else (dst, src)

        def address(side: int, place: tuple[int, int]) -> int:
            starts = sides[side]
            return 0 if starts is None else starts[place[0]] + place[1]

        board, bell = peer_board or (local.board.native if local.board else None, self.bell)
        self.native = _core.Channel(
            id=self.id,
            shapes=[(*shape.src, *shape.dst, *map(int, shape[2:])) for shape in layout.shapes],
            layers=[
                (share, level, [(address(0, p.src), address(1, p.dst), p.shape) for p in planes])
                for _, share, level, planes in layout.layers
            ],
            board=board,
            bell=bell,
            device=local.device,
            outbox=local.outbox,
            sending=local.sending,
            checksum=self.checksum,
            both_sides=peer_addresses is not None,
            pack_below=pack_below,
            direct_bytes=max(direct_bytes, layout.segment_bytes),
            packed_bytes=max(packed_bytes, layout.segment_bytes),
            spin_ns=spin_ns,
            inline_bytes=inline_bytes,
            copy_at_end=self.copy_at_end,
        )
        return self.native

    def stop_lanes(self) -> None:
        """Block until no lane runs."""
        if hasattr(self, "native"):
            self.native.stop()


class Transport(ABC):
    """One way to move bytes. Its constructor raises SetupError if this end cannot use it."""

    name: ClassVar[str]

    def __init__(self, local: Resources) -> None:
        self.local = local

    @abstractmethod
    async def open(self, talk: Talk, channel: Channel) -> None:
        """Build the channel, in step with the peer, and prove it by a real copy.

        This runs on the control thread, so anything slow goes through `off_thread`. Put all that
        needs undoing on `channel.resources` at once. Any exception makes the transport unusable
        for this link; raise Unusable where you can say why.
        """

    def close(self) -> None:  # noqa: B027
        """Release what the constructor took. All channels are closed by now."""
