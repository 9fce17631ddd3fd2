"""A pool's spec, from the flags and from a model's config. It needs no weights."""

import importlib.util
from dataclasses import replace
from typing import Any

from kvxfer import CacheSpec, SetupError
from kvxfer.cache.spec import dtype_name
from kvxfer.daemon.node import Node
from kvxfer.daemon.settings import GEOMETRY, REFERENCE
from kvxfer.util.fields import dashed


def pool_spec(node: Node, peer: CacheSpec | None = None) -> CacheSpec:
    """Return this rank's spec. What the flags leave open is the peer's, or else the default."""
    name = node.settings.model
    if not name:
        return node.spec(peer or REFERENCE)
    config = load_config(name)
    try:
        heads = config.num_attention_heads
        base = CacheSpec(
            num_layers=config.num_hidden_layers,
            num_kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            block_size=REFERENCE.block_size,
            dtype=dtype_name(config.dtype or "float32"),
        )
    except AttributeError:
        raise ValueError(f"--model {name!r} is a {config.model_type}, with no KV cache") from None
    given = node.settings.geometry()
    for field in ("num_layers", "num_kv_heads", "head_dim"):
        if given.get(field, own := getattr(base, field)) != own:
            raise ValueError(f"--{dashed(GEOMETRY[field])} is {given[field]}, but {name} has {own}")
    if peer:
        base = replace(base, block_size=peer.block_size, dtype=peer.dtype, layout=peer.layout)
    return node.spec(base)


def load_config(name: str) -> Any:
    if not importlib.util.find_spec("transformers"):
        raise SetupError("--model needs transformers: pip install 'kvxfer[model]'")
    import transformers

    return load(transformers.AutoConfig, name)


def load(kind: Any, name: str, **options: Any) -> Any:
    """Call `from_pretrained`, whose many kinds of failure all mean a model that we cannot use."""
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load --model {name!r}: {cause}") from error
