"""What the scheduler tells every worker in one engine step, and what the workers tell it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from kvxfer.errors import TransferError
from kvxfer.integrations.vllm.params import TransferKey

Tables = Sequence[Sequence[int]]
"""A request's block ids, for each of vLLM's cache groups."""


class Chunk(NamedTuple):
    """Prefill: send a request's tokens up to `upto`."""

    request: str
    key: TransferKey
    tables: Tables
    upto: int
    second: bool = False
    """The first attempt was preempted."""
    computed: bool = False
    """An earlier step computed these tokens, not this one."""
    priority: int = 0


class Load(NamedTuple):
    """Decode: receive a request's tokens from `skip` on."""

    request: str | None
    """None if the request does not wait, and this only lets prefill free its blocks."""
    key: TransferKey
    tables: Tables
    skip: int
    sources: Sequence[str]
    priority: int = 0


class Claim(NamedTuple):
    """Decode: a request has no blocks yet, and prefill is to keep its cache."""

    request: str
    key: TransferKey
    sources: Sequence[str]


class PrefixMove(NamedTuple):
    """A shared prefix, and its blocks in this engine."""

    key: TransferKey
    tables: Tables
    timeout: float


class PrefixLoad(NamedTuple):
    request: str
    move: PrefixMove
    skip: int
    sources: Sequence[str]
    """Empty for a load that cannot start, and only has to end."""


class PrefixEnd(NamedTuple):
    """How a shared prefix's transfer has ended at one worker."""

    id: str
    error: TransferError | None
    request: str | None = None
    partial: Sequence[tuple[int, int]] = ()
    """As in `Report`."""


@dataclass
class Step:
    # Prefill. Requests are named by vLLM's ids.
    arrived: list[tuple[str, TransferKey]] = field(default_factory=list)
    """New requests, for which decode is to keep waiting."""
    preempted: list[str] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    withdrawn: list[tuple[str, TransferKey]] = field(default_factory=list)
    """Requests whose cache will not be sent after all."""
    held: list[str] = field(default_factory=list)
    """Finished requests, whose blocks vLLM keeps until each worker reports them."""
    evicted: list[str] = field(default_factory=list)
    """Held requests that must give their blocks up."""
    # Decode.
    claims: list[Claim] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    postponed: list[TransferKey] = field(default_factory=list)
    """Loads that are to give their blocks back, if prefill has not begun on them."""
    failed: list[str] = field(default_factory=list)
    """Requests that wait for a load which cannot start."""
    declined: list[tuple[TransferKey, Sequence[str]]] = field(default_factory=list)
    """Caches that are no longer wanted, and their sources."""
    # Shared prefixes. `recalled` and `abandoned` have the ids of those that are to be cancelled.
    served: list[PrefixMove] = field(default_factory=list)
    computes: bool = False
    """The engine has requests of its own at work, which what it serves must not slow."""
    recalled: list[str] = field(default_factory=list)
    fetched: list[PrefixLoad] = field(default_factory=list)
    abandoned: list[str] = field(default_factory=list)
    awaits_loads: bool = False
    """The step computes nothing, so all its time delays the first token of a loading request."""


@dataclass
class Report:
    """Each list has a request once for every worker that says so."""

    # Prefill.
    claimed: list[str] = field(default_factory=list)
    """Held requests that a decode has asked for."""
    refused: list[str] = field(default_factory=list)
    """Held requests that no decode will ask for."""
    # Decode. All but `offered` come no later than the end of the request's load.
    postponed: list[str] = field(default_factory=list)
    offered: list[str] = field(default_factory=list)
    """Postponed requests that need wait no longer."""
    missed: list[str] = field(default_factory=list)
    """Loads that found no cache, though nothing has failed. Decode computes these prompts."""
    partial: list[tuple[str, int, int]] = field(default_factory=list)
    """Blocks that a load has filled only in part: the request, the table, and the entry."""
    # Shared prefixes.
    served: list[PrefixEnd] = field(default_factory=list)
    fetched: list[PrefixEnd] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, other: "Report") -> None:
        for each in fields(self):
            getattr(self, each.name).extend(getattr(other, each.name))
