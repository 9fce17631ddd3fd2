"""What vLLM's configuration means for the scheduler, and what we refuse at start."""

from typing import Any

STATES = ("MambaManager", "CircularBufferManager")
_MANAGERS = ("FullAttentionManager", "SlidingWindowManager", *STATES)


def check(cache_config: Any) -> None:
    """Raise ValueError for an engine whose block tables we would misread."""
    for group in cache_config.transfer_groups:
        if (manager := group.manager_cls.__name__) not in _MANAGERS:
            raise ValueError(
                f"KvxferConnector does not support the blocks of {manager}. With local "
                "attention, --disable-hybrid-kv-cache-manager keeps them as full attention's."
            )


def check_sharing(config: Any, cache_config: Any) -> None:
    """Raise ValueError for an engine whose prefix cache does not have all that a peer needs."""
    if not config.cache_config.enable_prefix_caching:
        raise ValueError("share_prefixes needs vLLM's prefix cache: pass --enable-prefix-caching")
    for group in cache_config.transfer_groups:
        if group.manager_cls.__name__ == "SlidingWindowManager" and config.num_reprefillable_tokens:
            raise ValueError(
                "share_prefixes does not support a sliding window together with several modules "
                "of multi-token prediction, as a hit in the prefix cache lacks some of its blocks"
            )
        if group.prefix_replay_tokens or not group.prefix_cacheable:
            raise ValueError(
                "share_prefixes does not support this model, as vLLM keeps the blocks of its "
                f"{group.manager_cls.__name__} out of the prefix cache"
            )


def cp_size(config: Any, group: Any) -> int:
    """How many ranks divide the tokens of one of vLLM's cache groups."""
    return int(config.parallel_config.decode_context_parallel_size) if group.dcp_sharded else 1


def block_tokens(config: Any, group: Any) -> int:
    """The tokens of a request that one entry of a group's table stands for, on all ranks."""
    return int(group.block_size) * cp_size(config, group)


def held_back(config: Any) -> int:
    """How many of a prompt's last tokens a prefill leaves to decode.

    Decode samples from the last. With several modules of multi-token prediction, prefill's draft
    cache of some more is made from guesses, which decode would never correct.
    """
    return max(1, int(config.num_reprefillable_tokens))


def drops_tokens(cache_config: Any) -> bool:
    """Whether computing a token drops something that computing it again would need."""
    return any(
        group.manager_cls.__name__ != "FullAttentionManager"
        for group in cache_config.transfer_groups
    )


def drop_last_tokens(config: Any, cache_config: Any, request: Any) -> None:
    """Make prefill stop where decode starts, so that its states and windows are the ones needed."""
    count = held_back(config)
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[-count:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:-count]
    del request._all_token_ids[-count:]  # noqa: SLF001
    request.num_prompt_tokens -= count
    request.truncate_block_hashes(cache_config.hash_block_size, config.num_hash_lookahead_tokens)


def reuses_blocks_early(config: Any, cache_config: Any) -> bool:
    """Whether a request's blocks may be written after its last chunk, with no warning.

    With overlapping steps it can still be preempted then, and a worker clears and copies blocks
    before it calls `handle_preemptions`.
    """
    copies = config.cache_config.enable_prefix_caching and any(
        block_tokens(config, group) != cache_config.hash_block_size
        for group in cache_config.kv_cache_groups
    )
    return config.max_concurrent_batches > 1 and (copies or cache_config.needs_kv_cache_zeroing)


def cache_dtype(config: Any, of_layer: str = "") -> str:
    """The engine's, or a layer's `kv_cache_dtype`, under one name."""
    dtype, own = str(of_layer or config.cache_config.cache_dtype), str(config.model_config.dtype)
    return {"auto": own.removeprefix("torch."), "fp8": "fp8_e4m3"}.get(dtype, dtype)
