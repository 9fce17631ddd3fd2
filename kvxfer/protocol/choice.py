"""Which transport two endpoints should use, and the words for why."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap

_WITH_GPU = ("cuda-ipc", "rdma", "shm", "tcp")  # there shm means staging, and two more copies
_ON_HOST = ("shm", "rdma", "tcp")
AS_ASKED = "as asked"
OTHER_HOST = "the peer is on another host, or has another socket_dir"


Mode = _core.Mode
"""Who moves the bytes through a channel. `native/protocol/state.h` explains each."""


class Side(Enum):
    """Where a transport was refused, as the words that say so."""

    HERE = "here, "
    PEER = "at the peer, "
    BETWEEN = ""


class Code(StrEnum):
    """Why a transport was refused. It goes on the wire as a step's `code`."""

    NOT_OFFERED = auto()
    OTHER_HOST = auto()
    UNREACHABLE = auto()  # for now, perhaps
    FAILED = auto()

    @classmethod
    def read(cls, code: str | None, text: str) -> "Code":
        """A later release's code reads as FAILED. The first release sends only the text."""
        if code is None and text == OTHER_HOST:
            return cls.OTHER_HOST
        return next((each for each in cls if each == code), cls.FAILED)


class Refusal(NamedTuple):
    transport: str
    side: Side
    code: Code
    text: str

    def __str__(self) -> str:
        return f"{self.transport}: {self.side.value}{self.text}"


def preference(layout: LayoutMap) -> tuple[str, ...]:
    """The transports to try between two pools, best first."""
    return _WITH_GPU if layout.src.on_gpu or layout.dst.on_gpu else _ON_HOST


def merit(layout: LayoutMap, transport: str, num_nics: int) -> tuple[int, int]:
    """Of two channels between the same pools, the one with the higher merit is kept."""
    return -preference(layout).index(transport), num_nics


def fell_back(layout: LayoutMap, chosen: str, same_host: bool) -> bool:
    """Whether a transport is slower than the one that suits where the two pools are."""
    nearby = "cuda-ipc" if layout.src.on_gpu and layout.dst.on_gpu else "shm"
    return merit(layout, chosen, 0) < merit(layout, nearby if same_host else "rdma", 0)


def may_improve(refusals: Sequence[Refusal]) -> bool:
    """Whether RDMA was passed over though both sides have it, as when a port is down."""
    return any(each.transport == "rdma" and each.side is Side.BETWEEN for each in refusals)


def explain(named: bool, detail: str, refusals: Sequence[Refusal]) -> str:
    """Return a channel's `why`. `named`: one of the endpoints offered no other transport."""
    if named:
        return f"{AS_ASKED}; {detail}"
    return "; ".join(["the best that passed a test copy", detail, *(f"not {r}" for r in refusals)])


class NoTransport(TransferError):
    """Every transport was refused."""

    refusals: Sequence[Refusal] = ()

    @classmethod
    def of(cls, refusals: Sequence[Refusal]) -> "NoTransport":
        passing = any(refusal.code is Code.UNREACHABLE for refusal in refusals)
        reason = "link_lost" if passing else "transport"
        error = cls(reason, "no transport works. " + "; ".join(map(str, refusals)))
        error.refusals = refusals
        return error
