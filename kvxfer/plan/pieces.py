"""The bytes of a state in parts that one rank gives to another, as few strided copies."""

from collections.abc import Sequence
from typing import NamedTuple

from kvxfer.cache.group import ITEM_BYTES, Group


class Axis(NamedTuple):
    """Repeats a piece so many times, at these distances in bytes."""

    times: int = 1
    src: int = 0
    dst: int = 0


class Piece(NamedTuple):
    """Bytes that are contiguous on both sides, repeated along `axes`, the innermost first."""

    src: int
    dst: int
    size: int
    heads: int
    """Those that it fills, as a mask over the heads of all the receiver's parts."""
    axes: tuple[Axis, ...] = ()


def bits(first: int, count: int) -> int:
    return ((1 << count) - 1) << first


def pieces_of(src: Group, dst: Group, given: Sequence[range]) -> list[Piece]:
    """For these heads of each part. Each piece has two axes, and the largest comes first.

    A convolution repeats its parts for each token, so its state takes no more than one launch.
    """
    return sorted(_fold(_fold(_joined(src, dst, given))), key=lambda piece: -piece.size)


def _joined(src: Group, dst: Group, given: Sequence[range]) -> list[Piece]:
    pieces: list[Piece] = []
    item, before = ITEM_BYTES[src.dtype], 0  # the receiver's heads in earlier parts
    for ours, theirs, heads in zip(src.state_parts, dst.state_parts, given, strict=True):
        if heads:
            at, to = (
                (part.offset + (heads.start - part.heads.start) * part.head_dim) * item
                for part in (ours, theirs)
            )
            size = len(heads) * ours.head_dim * item
            filled = bits(before + heads.start - theirs.heads.start, len(heads))
            last = pieces[-1] if pieces else None
            if last and (at, to) == (last.src + last.size, last.dst + last.size):
                pieces[-1] = last._replace(size=last.size + size, heads=last.heads | filled)
            else:
                pieces.append(Piece(at, to, size, filled))
        before += len(theirs.heads)
    return pieces


def _fold(pieces: Sequence[Piece]) -> list[Piece]:
    """Give each one more axis, along which it takes in those like it at even distances."""
    runs: list[Piece] = []
    for piece in pieces:
        for index, run in enumerate(runs):
            *inner, axis = run.axes
            distance = piece.src - run.src, piece.dst - run.dst
            axis = Axis(1, *distance) if axis.times == 1 else axis
            alike = (run.size, tuple(inner)) == (piece.size, piece.axes)
            if alike and distance == (axis.times * axis.src, axis.times * axis.dst):
                axes = *inner, axis._replace(times=axis.times + 1)
                runs[index] = run._replace(heads=run.heads | piece.heads, axes=axes)
                break
        else:
            runs.append(piece._replace(axes=(*piece.axes, Axis())))
    return runs
