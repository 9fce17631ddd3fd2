"""What an offer must match, and the words for a mismatch. `native/protocol/identity.h` compares."""

from collections.abc import Mapping
from typing import Any

from msgspec.msgpack import decode

from kvxfer.errors import TransferError, printable
from kvxfer.native import _core
from kvxfer.protocol.codec import encode
from kvxfer.protocol.messages import Tag

Contents = Mapping[str, Mapping[str, str]]
"""For each thing that decides a cache's bytes, its digests by method, the best method first."""


def identity(num_tokens: int, tag: Tag, contents: Contents | None) -> _core.Identity:
    return _core.Identity(
        num_tokens,
        b"" if tag is None else encode(tag),
        b"" if contents is None else encode(contents),
    )


def tag_of(identity: _core.Identity) -> Any:
    return decode(identity.tag) if identity.tag else None


def mismatch(transfer_id: str, sent: _core.Identity, wanted: _core.Identity) -> TransferError:
    """For two that differ."""
    found = _core.difference(sent, wanted)
    assert found is not None
    if found.field is _core.Field.CONTENTS:
        what = _explain(found, decode(sent.contents), decode(wanted.contents))
        return TransferError("mismatch", f"{transfer_id!r} was made from something else: {what}")
    name, both = "tag", (tag_of(sent), tag_of(wanted))
    if found.field is _core.Field.TOKENS:
        name, both = "num_tokens", (sent.tokens, wanted.tokens)
    theirs, ours = (printable(repr(value)) for value in both)
    values = f"{theirs} at a sender and {ours} at the receiver"
    return TransferError("mismatch", f"{name} of {transfer_id!r} is {values}")


def _explain(found: _core.Difference, sent: Contents, wanted: Contents) -> str:
    name, method = found.thing, found.method
    theirs, ours = sent.get(name, {}), wanted[name]
    if method is None:
        return printable(
            f"{name} cannot be compared: a sender has {list(theirs)}, the receiver {list(ours)}"
        )
    return printable(
        f"{name}, by {method}: {theirs[method]} at a sender, {ours[method]} at the receiver"
    )
