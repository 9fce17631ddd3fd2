"""The messages between two endpoints. docs/protocol.md explains each.

A field's type is checked when a message is decoded. A field that has its default is not sent, and
one that this release does not know is passed over. `name=` keeps a field's name on the wire.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, field

from kvxfer.errors import REASONS, TransferError, printable
from kvxfer.util import checks
from kvxfer.util.limits import (
    MAX_ID_CHARS,
    MAX_PAYLOAD_BYTES,
    MAX_PRIORITY,
    MAX_TAG_BYTES,
    MAX_TOKENS,
    MIN_PRIORITY,
)

VERSION = 2
OLDEST_VERSION = 1
PREFIXES = "prefixes"
"""The role in the hellos of two engines that share those."""

Tag = str | bytes | int | None
Id = Annotated[str, Meta(max_length=MAX_ID_CHARS)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, lt=2.0**63)]
Priority = Annotated[int, Meta(ge=MIN_PRIORITY, le=MAX_PRIORITY)]
Payload = Annotated[bytes, Meta(max_length=MAX_PAYLOAD_BYTES)]
WireTables = dict[str, bytes]
"""Each group's block table, as int32."""


class Message(Struct, tag_field="type", tag=str.lower, omit_defaults=True, kw_only=True, gc=False):
    """The connection fills in its own id, and the message's number."""

    connection: bytes = field(default=b"", name="link")
    n: int = 0


# About the connection.


class Hello(Message):
    """Only the version's type is fixed, so that any later release is refused by its version."""

    version: Count
    oldest: Any = None
    proof: Any = None
    role: Any = None
    pool: Any = None
    checksum: Any = None
    contents: Any = None
    pool_2: Any = None
    """Takes the place of `pool` from version 2 on."""

    def check_version(self) -> None:
        oldest = self.version if self.oldest is None else self.oldest
        if self.version < OLDEST_VERSION or type(oldest) is not int or oldest > VERSION:
            versions = f"version {VERSION}, the other version {self.version}"
            raise TransferError("protocol", f"one endpoint speaks protocol {versions}")


class Ping(Message):
    """A heartbeat. A message whose type this release does not know is read as one."""


class Bye(Message):
    reason: str
    message: str

    @classmethod
    def of(cls, error: TransferError) -> Self:
        return cls(error.reason, error.message)


class Call(Message):
    call: Count
    body: Any = None


class Reply(Message):
    call: Count
    body: Any = None


# About its channels.


class Open(Message):
    channel: Count


class Step(Message):
    """One turn in the negotiation of a channel: a transport's `data`, or why it `failed`."""

    channel: Count
    round: Count
    data: dict[str, Any] | None = None
    failed: str | None = None
    code: str | None = None


class Lost(Message):
    """One path of a channel has ended. Only the receiver, once it has fenced it, says `taken`."""

    channel: Count
    path: Count
    message: str
    taken: Count | None = None


class Hangup(Message):
    channel: Count
    fenced: bool = field(name="cut")
    message: str


# The records of a transfer's success, which `native/protocol/records.cc` reads and writes.


class Offer(Message):
    id: Id
    epoch: Count = field(name="ticket")
    channel: Count
    tokens: Tokens
    seconds: Seconds
    overlaps: list[Count] = field(name="shares")
    confirms: bool
    tag: Any = None
    contents: Mapping[str, Mapping[str, Any]] | None = None
    # For a receiver that pulls: the source blocks, and where their progress is published.
    blocks: WireTables | None = None
    upto: Tokens | None = None
    slot: Count | None = None
    generation: Annotated[int, Meta(ge=0)] | None = None
    # For an unreserved write: its one layer, and its blocks at the receiver.
    layer: Count | None = None
    into: WireTables | None = None
    # The sender takes a grant that skips every token, and answers it with the payload.
    has_payload: bool = False
    priority: Priority = 0

    def __post_init__(self) -> None:
        check_tag(self.tag)


class Grant(Message):
    id: Id
    epoch: Count = field(name="ticket")
    skip: Count
    blocks: WireTables | None = None
    priority: Priority = 0


class Extend(Message):
    id: Id
    epoch: Count = field(name="ticket")
    upto: Count
    blocks: WireTables


class Confirm(Message):
    id: Id
    epoch: Count = field(name="ticket")
    payload: Payload | None = None
    checksums: list[int] | None = None


class Ack(Message):
    id: Id
    nbytes: Count = field(name="bytes")
    waited: Seconds
    wire: Seconds


class Want(Message):
    id: Id
    seconds: Seconds


# About the rest of its course.


class Renew(Message):
    id: Id
    seconds: Seconds


class Fail(Message):
    id: Id
    reason: str
    message: str


class Stopped(Message):
    id: Id
    epoch: Count = field(name="ticket")


Record = Want | Offer | Grant | Extend | Confirm | Ack
_AboutChannel = Open | Step | Lost | Hangup
AnyMessage = Hello | Ping | Bye | Call | Reply | _AboutChannel | Record | Renew | Fail | Stopped


def own_hello(role: str) -> Hello:
    return Hello(VERSION, OLDEST_VERSION, role=role)


def peer_error(message: Bye | Fail, peer: str) -> TransferError:
    """Return the error that a peer reports. A later release's reason reads as `internal`."""
    reason = message.reason if message.reason in REASONS else "internal"
    return TransferError(reason, f"{peer} says: {printable(message.message, 2000)}")


def check_tag(tag: Any) -> Tag:
    """Return the tag as a message can hold it, or raise ValueError."""
    if tag is None:
        return None
    if isinstance(tag, (str, bytes)):
        fits = len(tag.encode() if isinstance(tag, str) else tag) <= MAX_TAG_BYTES
    else:
        fits = isinstance(tag := checks.plain(tag), int) and -(2**63) <= tag < 2**64
    if not fits:
        raise ValueError(
            f"tag must be a 64-bit integer, or text or bytes of at most {MAX_TAG_BYTES} bytes"
        )
    return tag  # type: ignore[no-any-return]
