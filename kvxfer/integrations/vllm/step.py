"""What the scheduler tells every worker in one engine step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvxfer.integrations.vllm.params import Ticket

Tables = Sequence[Sequence[int]]
"""A request's block ids, for each of vLLM's cache groups."""


class Chunk(NamedTuple):
    """Prefill: send a request's tokens up to `upto`."""

    request: str
    ticket: Ticket
    tables: Tables
    upto: int
    second: bool = False
    """The first attempt was preempted."""
    computed: bool = False
    """An earlier step computed these tokens, not this one."""


class Load(NamedTuple):
    """Decode: receive a request's tokens from `skip` on."""

    request: str | None
    """None if the request does not wait, and this only lets prefill free its blocks."""
    ticket: Ticket
    tables: Tables
    skip: int
    sources: Sequence[str]


@dataclass
class Step:
    # Prefill. Requests are named by vLLM's ids.
    preempted: list[str] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    withdrawn: list[tuple[str, Ticket]] = field(default_factory=list)
    """Requests whose cache will not be sent after all."""
    held: list[str] = field(default_factory=list)
    """Finished requests, whose blocks vLLM keeps until each worker reports them."""
    # Decode.
    loads: list[Load] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    """Requests that wait for a load which cannot start."""
    declined: list[tuple[Ticket, Sequence[str]]] = field(default_factory=list)
    """Caches that are no longer wanted, and their sources."""
