"""Comparing what two caches were made from, between ends that both do so. See docs/protocol.md."""

from collections.abc import Mapping
from typing import Any, Self

from kvxfer.errors import printable

Contents = Mapping[str, Mapping[str, str]]
"""For each thing that decides a cache's bytes, its digests by method, the best method first."""


class ContentTag(bytes):
    """A tag that also says what the cache is made from. Older peers see only its bytes."""

    contents: Contents

    def __new__(cls, tag: bytes, contents: Contents) -> Self:
        self = super().__new__(cls, tag)
        self.contents = contents
        return self


def tag_of(offer: dict[str, Any]) -> ContentTag:
    """Return the tag of a peer's offer with its contents, or raise ValueError."""
    tag, contents = offer.get("tag"), offer.get("contents")
    if type(tag) is not bytes or type(contents) is not dict:
        raise ValueError("the offer does not state its contents")
    if not all(type(digests) is dict for digests in contents.values()):
        raise ValueError("the offer's contents are not digests")
    return ContentTag(tag, contents)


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
