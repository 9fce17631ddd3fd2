"""A worker's cache, as read from vLLM's configuration and model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec

from kvxfer import StaticScales
from kvxfer.cache.spec import dtype_name
from kvxfer.integrations.common.digests import digest
from kvxfer.integrations.vllm import states
from kvxfer.integrations.vllm.drafts import draft_layers, draft_model
from kvxfer.integrations.vllm.engine import STATES, cache_dtype, cp_size
from kvxfer.integrations.vllm.formats import Format
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.scales import Scales, largest, own_scales, static_scales, whole_scales

_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")


def read_layout(
    worker: Any, cache_config: Any, tensors: dict[str, torch.Tensor], quantize: bool
) -> Layout:
    """Describe this worker's cache. All the engine's workers must call this together."""
    config = worker.vllm_config
    modules, drafts = config.compilation_config.static_forward_context, draft_layers(worker)
    models = filter(None, [worker.get_model(), draft_model(worker)])
    parents = {child: each for m in models for each in m.modules() for child in each.children()}
    # A layer that reads another's cache is in no tensor's list.
    owners = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    formats = {}
    for table in cache_config.transfer_group_ids:
        group = cache_config.kv_cache_groups[table]
        for name in owners.intersection(group.kv_cache_specs):
            spec, module = group.kv_cache_specs[name], modules.get(name)
            fields = _fields(config, spec, module, parents.get(module))
            formats[name] = _format(
                config, group, spec, table=table, draft=name in drafts, **fields
            )
    own, scales = {name: tensors[name] for name in formats}, read_scales(modules, formats)
    for stage_formats, stage_scales in gather(get_pp_group(), (formats, scales)):
        formats, scales = formats | stage_formats, scales | stage_scales
    tp, pcp, dcp = get_tp_group(), get_pcp_group(), get_dcp_group()
    # Prefill's context-parallel ranks have the same heads, and so count as further replicas.
    rank = tp.rank_in_group * pcp.world_size + pcp.rank_in_group
    return Layout(
        formats,
        own,
        cache_config.num_blocks,
        model=_fingerprint(config, largest(scales)),
        tp_size=tp.world_size * pcp.world_size,
        tp_rank=rank - rank % dcp.world_size + dcp.rank_in_group,
        cp_interleave=config.parallel_config.cp_kv_cache_interleave_size,
        quantize=_fp8_layers(formats, scales) if quantize else None,
    )


def read_scales(modules: Mapping[str, Any], names: Iterable[str]) -> Scales:
    """Those of all this stage's heads. Its workers must call this together."""
    return whole_scales(gather(get_tp_group(), own_scales(modules, names)))


def _format(config: Any, group: Any, spec: Any, **fields: Any) -> Format:
    manager = group.manager_cls.__name__
    form = Format(
        block_size=group.block_size,
        shape=(spec.num_heads, spec.num_states, spec.state_content_size_bytes),
        padding=spec.page_size_bytes - spec.real_page_size_bytes,
        window=max(1, group.sliding_window_reach) if manager == "SlidingWindowManager" else None,
        state=manager in STATES,
        cp_size=cp_size(config, group),
        **fields,
    )
    parallel = config.parallel_config
    pcp = parallel.prefill_context_parallel_size
    # A spec cannot say that ranks hold copies of several heads, or of a part of a state.
    copied = form.state_parts or form.shape[0] > 1
    if pcp > 1 and copied and form.cp_size != pcp:
        raise ValueError(
            "KvxferConnector does not support --prefill-context-parallel-size with "
            f"{form.backend}, whose ranks hold several heads each"
        )
    return form


def _fields(config: Any, spec: Any, module: Any, parent: Any) -> dict[str, Any]:
    """Those of a Format that depend on the kind of layer."""
    tp_size = config.parallel_config.tensor_parallel_size
    if isinstance(spec, MambaSpec):
        return {
            "backend": spec.mamba_type.name,
            "packing": f"{spec.shapes} {spec.dtypes}",
            "shards": 1 if spec.tp_replicated else tp_size,
            "state_parts": states.state_parts(spec, module, tp_size),
            "state_kind": states.state_kind(spec),
        }
    if not isinstance(spec, AttentionSpec) or module is None:
        raise ValueError(f"KvxferConnector does not support a cache of {type(spec).__name__}")
    at_first = spec.max_tp_shards or _kv_heads_of_model(config, spec) or tp_size
    total = getattr(parent, "total_num_kv_heads", None)
    stated = type(total) is int and max(total // tp_size, 1) == spec.num_kv_heads
    dtype = getattr(module, "kv_cache_dtype", None)
    return {
        "backend": module.get_attn_backend().get_name(),
        "packing": _packing(spec),
        "shards": min(tp_size, spec.max_tp_shards or (total if stated else None) or at_first),
        "shards_at_first": min(tp_size, at_first),
        "k_width": spec.head_size if spec.head_size_v else 0,
        "fp8": dtype_name(dtype) if dtype in _FP8 and spec.dtype.itemsize == 1 else "",
    }


def _fp8_layers(formats: Mapping[str, Format], scales: Scales) -> dict[str, StaticScales]:
    fp8 = {name: form for name, form in formats.items() if form.fp8}
    if not fp8:
        raise ValueError(
            f"quantize needs a --kv-cache-dtype of {', '.join(_FP8)}, and an --attention-backend "
            "that does not pack it, as that of sparse MLA does"
        )
    for form in fp8.values():
        if not form.by_token:
            raise ValueError(
                f"quantize does not support the cache of {form.backend}: choose another "
                "--attention-backend, or give prefill the same --kv-cache-dtype"
            )
    return {
        name: static_scales(scales[name], form.shape[0] * form.shards) for name, form in fp8.items()
    }


def _packing(spec: Any) -> str:
    plain = (
        spec.kv_quant_mode in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
        and spec.tokens_per_state == 1
    )
    return "" if plain else f"{spec.kv_quant_mode.name} tokens/row={spec.tokens_per_state}"


def _kv_heads_of_model(config: Any, spec: Any) -> int | None:
    """The layer's heads over all ranks, if the model's configuration shows that ranks share some.

    A layer that may differ from the model's counts as not shared. That is safe: two engines then
    agree on it only at the same tp_size.
    """
    model = config.model_config
    varied = any(
        "key_value_heads" in key and key != "num_key_value_heads" and value is not None
        for key, value in model.hf_text_config.to_dict().items()
    )
    if varied or config.speculative_config or spec.head_size != model.get_head_size():
        return None
    return int(model.get_total_num_kv_heads()) if spec.num_kv_heads == 1 else None


def _fingerprint(config: Any, scales: dict[str, list[float]]) -> str:
    """What a peer compares if it cannot compare contents. Such peers rely on its exact form."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    return (
        f"{model.served_model_name} revision={model.revision} cache={cache_dtype(config)} "
        f"rope={digest(rope, 8)} scales={digest(scales, 8)}"
    )


def gather(group: Any, value: Any) -> list[Any]:
    """The value of each rank in one of vLLM's groups. They must all call this together."""
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values
