"""Once for a connection: which heads of which layers two pools share, and where they lie."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from kvxfer.cache.group import ITEM_BYTES, Group
from kvxfer.cache.memory import Placement, View
from kvxfer.cache.spec import CacheSpec
from kvxfer.native import _core
from kvxfer.plan import shares
from kvxfer.plan.convertible import check_convertible, group_pairs, static_scale
from kvxfer.plan.pieces import Piece, bits, pieces_of
from kvxfer.plan.segments import native_group

_MOST_PLANES = 4  # of one layer, in native code


class Overlap(NamedTuple):
    """Layers that are in one group at the sender and in one at the receiver.

    Their heads may make several overlaps, if they have scales of their own or many pieces.
    """

    src: Group
    dst: Group
    heads: range
    layers: tuple[int, ...]
    coverage: int
    """The receiver's (layer, head) pairs that it fills, as a coverage mask."""
    whole_blocks: bool
    """A window moves from the start of the receiver's block in which it begins."""
    interleaving: shares.Interleaving
    pieces: tuple[Piece, ...]

    @property
    def narrows(self) -> bool:
        return self.src.dtype != self.dst.dtype


class Plane(NamedTuple):
    """One part of one layer, on both sides. Each view starts at the first shared head."""

    src: View
    dst: View
    heads: int
    items: int
    item_bytes: int
    """At the receiver."""
    scale: float = 1.0


class Layer(NamedTuple):
    number: int
    overlap: int
    watermark: int
    """Its place among the sender's layers, and so in a slot of the progress table."""
    planes: tuple[Plane, ...]


def coverage(spec: CacheSpec, layers: Iterable[int], heads: int | None = None) -> int:
    """Return a mask with a bit for each (layer, head) pair.

    `heads` is a mask over those that the rank holds of a layer. None means all.
    """
    mask, width = 0, max(map(_count_heads, spec.held_groups))
    for layer in layers:
        given = bits(0, _count_heads(spec.group_of[layer])) if heads is None else heads
        mask |= given << layer * width
    return mask


class LayoutMap:
    """All that a connection's transfers have in common. Both endpoints derive the same one.

    by_content: both endpoints compare each transfer's contents, in place of `model` and tags.
    """

    def __init__(self, src: Placement, dst: Placement, *, by_content: bool = False) -> None:
        check_convertible(src.spec, dst.spec, by_content)
        self.src, self.dst, self.by_content = src, dst, by_content
        self.overlaps: list[Overlap] = []
        self.layers: list[Layer] = []
        places = {layer: index for index, layer in enumerate(src.spec.held_layers)}
        for (a, b), layers in group_pairs(src.spec, dst.spec).items():
            for overlap in self._overlaps(a, b, tuple(layers)):
                for layer in layers:
                    planes = self._planes(overlap, layer)
                    self.layers.append(Layer(layer, len(self.overlaps), places[layer], planes))
                self.overlaps.append(overlap)

    @property
    def segment_bytes(self) -> int:
        """The most that one block of one layer holds on either side: the least a buffer needs."""
        return max(
            min(
                sum(map(g.block_bytes, g.parts)) // len(g.heads) for g in (overlap.src, overlap.dst)
            )
            * len(overlap.heads)
            for overlap in self.overlaps
        )

    @cached_property
    def native(self) -> _core.Layout:
        """What the handshake needs of it, which also plans each transfer."""
        src, dst = self.src.spec, self.dst.spec
        overlaps = [
            _core.Overlap(
                native_group(each.src),
                native_group(each.dst),
                each.coverage,
                _mask(each.layers),
                each.whole_blocks,
                shares.turn(each.src, src, dst.tp_rank),
                _core.Interleaving(*each.interleaving),
            )
            for each in self.overlaps
        ]
        debts = [_core.Debt(rank, _mask(owed), turn) for rank, owed, turn in shares.debts(src, dst)]
        pools = _native_pool(self.src), _native_pool(self.dst)
        numbers = [layer.number for layer in self.layers]
        excused = coverage(dst, (layer for layer in dst.held_layers if layer >= src.num_layers))
        return _core.Layout(*pools, overlaps, numbers, debts, dst.tp_rank, self.by_content, excused)

    def _overlaps(self, a: Group, b: Group, layers: tuple[int, ...]) -> Iterator[Overlap]:
        heads = shares.common(a.heads, b.heads)
        if not heads or not shares.share_tokens(a.context, b.context):
            return
        # Only then do the rows before a window lie in a block that the sender still has.
        whole = self.by_content and a.block_size % b.block_size == 0 and a.context == b.context
        interleaving = shares.interleaving(a.context, b.context)
        if a.state_parts:
            dst = self.dst.spec
            pieces = pieces_of(a, b, shares.given_heads(a, self.src.spec, dst.tp_size, dst.tp_rank))
            for first in range(0, len(pieces), _MOST_PLANES):
                some = tuple(pieces[first : first + _MOST_PLANES])
                filled = self._coverage(b, layers, sum(piece.heads for piece in some))
                yield Overlap(a, b, heads, layers, filled, whole, interleaving, some)
            return
        by_head = a.dtype != b.dtype and self._scales_vary(b, layers, heads)
        for run in [range(head, head + 1) for head in heads] if by_head else [heads]:
            filled = self._coverage(b, layers, bits(run.start - b.heads.start, len(run)))
            yield Overlap(a, b, run, layers, filled, whole, interleaving, ())

    def _coverage(self, group: Group, layers: tuple[int, ...], heads: int) -> int:
        """A receiver counts by its own spec, whichever description a sender has got."""
        if (own := self.dst.stands_for) is None:
            return coverage(self.dst.spec, layers, heads)
        numbers = dict(zip(self.dst.spec.held_layers, own.held_layers, strict=True))
        every_head = heads == bits(0, len(group.heads))
        return coverage(own, map(numbers.__getitem__, layers), None if every_head else heads)

    def _scales_vary(self, group: Group, layers: tuple[int, ...], heads: range) -> bool:
        return any(
            len({static_scale(self.dst.spec, layer, part, head) for head in heads}) > 1
            for layer in layers
            for part in group.parts
        )

    def _planes(self, overlap: Overlap, layer: int) -> tuple[Plane, ...]:
        if overlap.pieces:
            src, dst = self.src.views[layer, "k"], self.dst.views[layer, "k"]
            return tuple(_plane_of(piece, src, dst) for piece in overlap.pieces)
        planes: list[Plane] = []
        heads = overlap.heads
        for part in overlap.src.parts:
            src, dst = self.src.views[layer, part], self.dst.views[layer, part]
            src = _shifted(src, (heads.start - overlap.src.heads.start) * src.head)
            dst = _shifted(dst, (heads.start - overlap.dst.heads.start) * dst.head)
            items = overlap.src.rows(part)[1]
            wide, item = (ITEM_BYTES[g.part_dtype(part)] for g in (overlap.src, overlap.dst))
            if items == 1 or (src.item, dst.item) == (wide, item):
                items, item = 1, items * item
            if overlap.narrows:
                scale = static_scale(self.dst.spec, layer, part, heads.start)
                planes.append(Plane(src, dst, len(heads), items, item, scale))
                continue
            if planes and (last := planes[-1]).items == items == 1:
                # K and V that lie side by side on both sides move as one row.
                step = last.item_bytes
                if (src, dst) == (_shifted(last.src, step), _shifted(last.dst, step)):
                    planes[-1] = last._replace(item_bytes=step + item)
                    continue
            planes.append(Plane(src, dst, len(heads), items, item))
        return tuple(planes)


def _plane_of(piece: Piece, src: View, dst: View) -> Plane:
    inner, outer = piece.axes
    src = _shifted(src, piece.src)._replace(head=outer.src, item=inner.src)
    dst = _shifted(dst, piece.dst)._replace(head=outer.dst, item=inner.dst)
    return Plane(src, dst, outer.times, inner.times, piece.size)


def _native_pool(pool: Placement) -> _core.Pool:
    held = [(native_group(group), pool.blocks_of(group)) for group in pool.spec.held_groups]
    return _core.Pool(held, list(pool.group_names))


def _count_heads(group: Group) -> int:
    return sum(len(part.heads) for part in group.state_parts) or len(group.heads)


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _shifted(view: View, nbytes: int) -> View:
    return view._replace(offset=view.offset + nbytes)
