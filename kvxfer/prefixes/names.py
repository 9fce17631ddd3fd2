"""What a prefix is called."""

import hashlib
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence

from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS

NAME_BYTES = 32
KEY_BYTES = 8
"""Peers are told only this much of each name, as a hint. A fetch states all of it."""


class PrefixNames:
    """The names of one request's prefixes. Each is a SHA-256 digest of all that decides its cache.

    A name does not depend on the block size. Tokens are read only as far as the longest prefix
    that is named. It is not thread-safe. A bad argument or token raises ValueError.

    tokens: the token ids. The sequence may grow later, but what it has must not change.
    context: whatever else decides the cache or who may share it, such as the adapter, the cache
        salt and the version of the weights.
    media: for each image, video or sound, the position of its first token and a digest of its data.
    lookahead: how many later tokens the cache of a token depends on, as a draft model's may.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        context: bytes = b"",
        media: Iterable[tuple[int, bytes]] = (),
        lookahead: int = 0,
    ) -> None:
        checks.instance("context", context, bytes)
        self._lookahead = checks.integer("lookahead", lookahead, 0, MAX_TOKENS)
        if not (hasattr(tokens, "__len__") and hasattr(tokens, "__getitem__")):
            raise ValueError(f"tokens must be a sequence, not {tokens!r:.80}")
        self._tokens, self._read = tokens, array("I")
        start = hashlib.sha256(b"kvxfer prefix %d %d %b" % (self._lookahead, len(context), context))
        self._states, self._lengths = {0: start}, [0]  # by how many tokens they have hashed
        self._offsets: list[int] = []
        self._media = [b""]  # for each count of them, a digest of the first so many
        for offset, data in sorted(map(_read_item, checks.sequence("media", media))):
            self._offsets.append(offset)
            self._media.append(
                hashlib.sha256(b"%b %d %b" % (self._media[-1], offset, data)).digest()
            )

    @property
    def longest(self) -> int:
        """The length of the longest prefix that has a name so far."""
        return max(min(len(self._tokens), MAX_TOKENS) - self._lookahead, 0)

    def name(self, num_tokens: int) -> bytes:
        """Return the name of the first `num_tokens` tokens."""
        return self.names(num_tokens, num_tokens, 1)[0]

    def names(self, first: int, last: int, step: int) -> list[bytes]:
        """Return the names of the prefixes of `first`, `first + step`, and up to `last` tokens."""
        first = checks.integer("a prefix's length", first, 1, MAX_TOKENS) + self._lookahead
        last = checks.integer("last", last, 0, MAX_TOKENS) + self._lookahead
        ends = range(first, last + 1, checks.integer("step", step, 1))
        if not ends:
            return []
        self._read_to(ends[-1])
        at = self._lengths[bisect_right(self._lengths, first) - 1]
        state, names = self._states[at].copy(), []
        for end in ends:
            state.update(self._read[at:end])
            names.append(state.digest())
            at = end
        if at not in self._states:
            self._states[at] = state
            insort(self._lengths, at)
        return list(map(self._with_media, names, ends)) if self._offsets else names

    def _with_media(self, name: bytes, end: int) -> bytes:
        media = self._media[bisect_left(self._offsets, end)]
        return hashlib.sha256(name + media).digest() if media else name

    def _read_to(self, end: int) -> None:
        if end <= len(self._read):
            return
        try:
            self._read += array("I", list(self._tokens[len(self._read) : end]))
        except (TypeError, OverflowError) as error:
            raise ValueError(f"tokens must be integers from 0 to 2**32 - 1: {error}") from None
        if end > len(self._read):
            raise ValueError(f"that name needs {end} tokens, but there are {len(self._read)}")


def _read_item(item: object) -> tuple[int, bytes]:
    pair = checks.sequence("each of media", item)
    if len(pair) != 2 or not isinstance(pair[1], bytes):
        raise ValueError(f"each of media must be a position and bytes, not {item!r:.80}")
    return checks.integer("a position of media", pair[0], 0, MAX_TOKENS), pair[1]
