"""What a caller asks of an endpoint, once its arguments are checked."""

from typing import NamedTuple

from msgspec import Struct

from kvxfer.plan.segments import Tables
from kvxfer.protocol.contents import Contents
from kvxfer.protocol.messages import Tag


class SendRequest(NamedTuple):
    id: str
    to: list[str]
    """Empty if receivers ask for it."""
    tables: Tables
    num_tokens: int
    timeout: float
    tag: Tag
    upto: int
    """Where the current chunk ends. The tables reach that far."""
    has_payload: bool = False
    priority: int = 0
    contents: Contents | None = None
    layer: int | None = None
    """An unreserved write moves this one layer, `into` blocks that the sender names."""
    into: Tables | None = None


class ExpectRequest(NamedTuple):
    id: str
    tables: Tables
    num_tokens: int
    skip: int
    timeout: float
    tag: Tag
    source: list[str]
    """Empty if senders dial us."""
    priority: int = 0
    contents: Contents | None = None
    layer: int | None = None
    """Set for an unreserved write."""


class Slot(Struct, frozen=True, gc=False):
    """A send's place in the progress table. The generation changes when the send lets go of it."""

    number: int
    generation: int
