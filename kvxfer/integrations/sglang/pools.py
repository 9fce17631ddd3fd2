"""What SGLang's memory pools hold, buffer by buffer.

Only pools of these exact classes are known: a subclass may keep other bytes in the same buffers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sglang.srt.runtime_context import get_parallel

from kvxfer import CacheGroup, StatePart
from kvxfer.integrations.sglang.refusals import unsupported

# A state's table has one entry whatever the request's length.
_STATE_BLOCK = 2**30
# A state is cut into equal parts, which stand for heads. Their number must not depend on tp_size.
_STATE_PARTS = 64
_FORM = CacheGroup("form", [0], dtype="uint8", v_head_dim=0, num_kv_heads=1, layout="NHD")
_TOKEN_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool")


class Name(NamedTuple):
    """The same in every server of a model, however that is spread over ranks."""

    draft: bool
    layer: int
    kind: str
    """`kv`, `index` or `state`."""
    piece: int = 0


class Buffer(NamedTuple):
    """What kvxfer takes for one layer."""

    name: Name
    table: str
    """Which of a request's tables it uses: `pages`, or the value of one of SGLang's StateTypes."""
    form: CacheGroup
    dtype: str
    blocks: int
    k: tuple[int, int]
    """An address, and the stride of the blocks."""
    v: tuple[int, int] | None = None
    parts: tuple[StatePart, ...] = ()
    """They take the place of the form's heads, but for a peer of protocol version 1."""


class Source(NamedTuple):
    """A model's pool, and how its heads are spread."""

    pool: Any
    config: Any
    """SGLang's ModelConfig."""
    tp_size: int
    draft: bool = False


def token_buffers(source: Source, window: int | None) -> Iterator[Buffer]:
    """The buffers that have rows for tokens. Of a draft, SGLang moves only full attention's."""
    pool, kind = source.pool, type(source.pool).__name__
    if kind == "SWAKVPool":
        sliding = {layer: is_sliding for layer, (_, is_sliding) in pool.layers_mapping.items()}
        yield from _attention(source, pool.full_kv_pool, [n for n in sliding if not sliding[n]])
        if not source.draft:
            yield from _attention(source, pool.swa_kv_pool, [*filter(sliding.get, sliding)], window)
    elif kind == "HybridLinearKVPool":
        yield from _attention(source, pool.full_kv_pool, [*pool.full_attention_layer_id_mapping])
    else:
        _check_kind(pool)
        first = 0 if source.draft else pool.start_layer
        yield from _attention(source, pool, range(first, first + pool.layer_num))


def state_buffers(pool: Any, model: Any, tp_size: int) -> Iterator[Buffer]:
    """The recurrent states of a MambaPool, in pieces that ranks divide as they do heads."""
    pieces: dict[int, int] = {}
    for field, tensor, axis, layer in pool._iter_transfer_state_entries():  # noqa: SLF001
        if not tensor.is_contiguous():
            raise unsupported(f"a recurrent state with the strides {tensor.stride()}")
        address, stride = tensor.data_ptr(), tensor[0].nbytes
        mixed = _mixer_parts(model, tensor, tp_size) if field == "conv" and axis == 0 else ()
        for parts, size in _state_pieces(pool, field, tensor, axis, tp_size):
            width = size // max(parts // tp_size, 1)
            form = replace(_FORM, state=True, layout="HND", block_size=_STATE_BLOCK)
            form = replace(form, num_kv_heads=parts, head_dim=width)
            pieces[layer] = pieces.get(layer, -1) + 1
            name = Name(False, layer, "state", pieces[layer])
            about = str(tensor.dtype), len(tensor), (address, stride)
            yield Buffer(name, "mamba", form, *about, parts=mixed if size == stride else ())
            address += size


def _mixer_parts(model: Any, tensor: Any, tp_size: int) -> tuple[StatePart, ...]:
    """The parts of Mamba-2's convolution, in bytes. Only its layers know them, and not the pool."""
    found = {
        # A mixer's own count of groups includes their copies.
        (mixer.num_heads, mixer.head_dim, mixer.norm.n_groups, mixer.ssm_state_size)
        for mixer in model.modules()
        if type(mixer).__name__ == "MambaMixer2"
    }
    if len(found) != 1:
        return ()
    ((heads, head_dim, groups, state_size),) = found
    parts = (heads, head_dim), (groups, state_size), (groups, state_size)
    if sum(max(count // tp_size, 1) * width for count, width in parts) != tensor.shape[1]:
        return ()
    return tuple(StatePart(count, width * tensor[0, 0].nbytes) for count, width in parts)


def _state_pieces(
    pool: Any, field: str, tensor: Any, axis: int | None, tp_size: int
) -> list[tuple[int, int]]:
    """For each run of a slot's bytes: its parts over all ranks, and its size on this one."""
    if axis is None:  # every rank has all of it
        return [(1, tensor[0].nbytes)]
    length, rows = tensor.shape[1 + axis], math.prod(tensor.shape[1 : 1 + axis])
    # A convolution's channels are several projections side by side, each divided by itself.
    totals = pool.conv_shard_groups if field == "conv" else [length * tp_size]
    if not totals or sum(totals) != length * tp_size:  # so only a peer of this tp_size will fit
        return [(tp_size, tensor[0].nbytes)]
    item = tensor[0].nbytes // (rows * length)
    parts = [math.lcm(math.gcd(total, _STATE_PARTS), tp_size) for total in totals]
    return [(n, total // tp_size * item) for n, total in zip(parts, totals, strict=True)] * rows


def _attention(
    source: Source, pool: Any, layers: Sequence[int], window: int | None = None
) -> Iterator[Buffer]:
    if not layers:
        return
    kind, page, table = _check_kind(pool), pool.page_size, "swa" if window else "pages"
    addresses, sizes, strides = pool.get_contiguous_buf_infos()
    places, count = list(zip(addresses, strides, strict=True)), len(layers)
    if len(places) != count * (2 if kind == "MHATokenToKVPool" else 1):
        raise unsupported(f"a {kind} with {len(places)} buffers for {count} layers")
    form = replace(_FORM, block_size=page, window=window, cp_size=_cp_size(pool))
    for index, layer in enumerate(layers):
        if not sizes[index]:
            continue
        k, v = places[index], places[count + index] if len(places) > count else None
        heads = pool.head_num if v else 1
        shape = replace(form, head_dim=k[1] // (page * heads), mla=not v)
        if v:
            total = _all_heads(source, heads, bool(window))
            shape = replace(shape, num_kv_heads=total, v_head_dim=v[1] // (page * heads))
        name = Name(source.draft, layer, "kv")
        yield Buffer(name, table, shape, str(pool.dtype), sizes[index] // k[1], k, v)
    if kind == "DSATokenToKVPool":
        # A page has the keys of all its tokens, and then their scales.
        for layer, address, size, stride in zip(layers, *pool.get_state_buf_infos(), strict=True):
            if size:
                shape = replace(form, layout="opaque:index", head_dim=stride // page)
                name = Name(source.draft, layer, "index")
                yield Buffer(name, "dsa", shape, "index", size // stride, (address, stride))


def _cp_size(pool: Any) -> int:
    """Context-parallel ranks take a request's tokens in turn, and each keeps its own in order."""
    parallel, kind = get_parallel(), type(pool).__name__
    if (size := int(parallel.attn_dcp_size)) == 1:
        return 1
    in_turn = kind == "MLATokenToKVPool" and pool.rows_are_dcp_collapsed
    if not in_turn or parallel.attn_dcp_rank != parallel.attn_tp_rank % size:
        raise unsupported(f"--dcp-size with the cache of this model, a {kind}")
    return size


def _check_kind(pool: Any) -> str:
    if (kind := type(pool).__name__) not in _TOKEN_POOLS:
        raise unsupported(f"the cache of this model, a {kind}")
    if (layout := getattr(pool, "kv_cache_layout", "nhd")) != "nhd":
        raise unsupported(f"the cache layout {layout}")
    return kind


def _all_heads(source: Source, own: int, sliding: bool) -> int:
    """The heads of all ranks. A rank with only one may share it, which the pool does not say.

    Where the model's configuration does not bear the pool out, heads count as not shared. That is
    safe, as two servers then agree on the number only at the same tp_size.
    """
    config = source.config
    total = config.get_swa_num_kv_heads(1) if sliding else config.get_num_kv_heads(1)
    return int(total if own == 1 and source.tp_size % total == 0 else own * source.tp_size)
