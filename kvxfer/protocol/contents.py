"""Whether an offer is of the cache that the receiver expects. See docs/protocol.md."""

from collections.abc import Mapping
from typing import NamedTuple

from kvxfer.errors import TransferError, printable
from kvxfer.protocol.messages import Offer, Tag

Contents = Mapping[str, Mapping[str, str]]
"""For each thing that decides a cache's bytes, its digests by method, the best method first."""


class Identity(NamedTuple):
    """What an offer must match. Where both sides state `contents`, those stand in for the tag."""

    num_tokens: int
    tag: Tag
    contents: Contents | None


def mismatch(offer: Offer, wanted: Identity) -> TransferError | None:
    if wanted == (offer.tokens, offer.tag, None):
        return None
    compared: list[tuple[str, object, object]] = [("num_tokens", offer.tokens, wanted.num_tokens)]
    if offer.contents is None or wanted.contents is None:
        compared.append(("tag", offer.tag, wanted.tag))
    elif what := difference(offer.contents, wanted.contents):
        return TransferError("mismatch", f"{offer.id!r} was made from something else: {what}")
    for name, theirs, ours in compared:
        if theirs != ours:
            sent, expected = printable(repr(theirs)), printable(repr(ours))
            values = f"{sent} at a sender and {expected} at the receiver"
            return TransferError("mismatch", f"{name} of {offer.id!r} is {values}")
    return None


def difference(sent: Contents, wanted: Contents) -> str | None:
    """Say how a sender's contents differ from the receiver's, which choose what is compared.

    The first method that both have decides. With no such method, nothing shows them to be equal.
    """
    for name, ours in wanted.items():
        theirs = sent.get(name, {})
        method = next((method for method in ours if method in theirs), None)
        if method is None:
            return printable(
                f"{name} cannot be compared: a sender has {list(theirs)}, the receiver {list(ours)}"
            )
        if theirs[method] != ours[method]:
            return printable(
                f"{name}, by {method}: {theirs[method]} at a sender, {ours[method]} at the receiver"
            )
    return None
