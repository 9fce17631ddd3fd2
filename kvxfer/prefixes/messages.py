"""What two engines say about prefixes, each as the body of a `call`. See docs/protocol.md."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvxfer.protocol.contents import Contents
from kvxfer.protocol.messages import Count, Seconds, Tokens
from kvxfer.util.limits import MAX_PEERS

ID_PREFIX = "prefix/"
"""Keeps the ids that peers choose apart from an engine's own."""


class Body(Struct, tag_field="op", tag=str.lower, omit_defaults=True):
    pass


class Describe(Body):
    """The first that each sends, and again when its model changes."""

    engine: Annotated[bytes, Meta(min_length=16, max_length=16)]
    block_size: Tokens
    workers: Annotated[list[str], Meta(min_length=1, max_length=MAX_PEERS)]
    model: Contents | None = None


class Keys(Body):
    added: bytes = b""
    removed: bytes = b""


class Request(Body):
    """Send this prefix as the transfer `id`. With no `id`, only say how much of it is held."""

    name: Annotated[bytes, Meta(min_length=32, max_length=32)]
    tokens: Tokens
    seconds: Seconds
    id: Annotated[str, Meta(pattern=f"^{ID_PREFIX}[0-9a-f]{{1,64}}\\Z")] | None = None
    skip: Count = 0


class Answer(Body):
    """To the request of the same call number."""

    tokens: Count


AnyBody = Describe | Keys | Request | Answer
_KNOWN = ("describe", "keys", "request", "answer")


def read(body: Any) -> AnyBody | None:
    """Return None for a later release's, and raise ValueError for a malformed one."""
    if isinstance(body, dict) and body.get("op") not in _KNOWN:
        return None
    return msgspec.convert(body, AnyBody, builtin_types=(bytes,))  # type: ignore[no-any-return]
