"""How a pool is described to a peer of protocol version 1.

Such a peer passes over the fields that it does not know. Where it would then misplace bytes, it
must be refused, or be given another description that needs none of them.
"""

from dataclasses import replace

from kvxfer.cache.kvcache import KVCache
from kvxfer.cache.memory import Memory, Placement
from kvxfer.cache.spec import CacheSpec


def needs_version_2(pool: Placement) -> bool:
    groups = () if pool.older else pool.spec.held_groups
    return any(group.context.size > 1 or group.split > 1 or group.state_parts for group in groups)


def as_version_1(pool: Placement) -> Placement:
    """What such a peer makes of our hello. It neither narrows numbers nor passes over drafts."""
    spec = pool.spec
    if pool.older or not (spec.quantize or spec.draft_layers):
        return pool.older or pool
    return replace(pool, spec=replace(spec, quantize=False, draft_layers=0))


def described_twice(cache: KVCache, older: KVCache) -> KVCache:
    """Return `cache`, but such that a peer of version 1 sees `older`.

    Both must be of the same memory, take the same block tables, and hold their layers in the same
    order. A layer whose heads the two count differently must not be divided between such peers.
    """
    spans: list[list[int]] = []
    for start, end in sorted([*_spans(cache.memory), *_spans(older.memory)]):
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    second = _placed(older.memory, spans, stands_for=cache.spec)
    starts = tuple(start for start, _ in spans)
    owner = cache.memory.owner, older.memory.owner
    placement = replace(_placed(cache.memory, spans), older=second)
    return KVCache(replace(cache.memory, placement=placement, addresses=starts, owner=owner))


def _spans(memory: Memory) -> list[tuple[int, int]]:
    regions = zip(memory.addresses, memory.placement.region_sizes, strict=True)
    return [(start, start + size) for start, size in regions]


def _placed(
    memory: Memory, spans: list[list[int]], stands_for: CacheSpec | None = None
) -> Placement:
    views = {}
    for key, view in memory.placement.views.items():
        address = memory.addresses[view.region] + view.offset
        region = next(index for index, (_, end) in enumerate(spans) if address < end)
        views[key] = view._replace(region=region, offset=address - spans[region][0])
    sizes = tuple(end - start for start, end in spans)
    return replace(memory.placement, region_sizes=sizes, views=views, stands_for=stands_for)
