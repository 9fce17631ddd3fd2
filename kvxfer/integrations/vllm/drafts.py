"""A draft model's layers, which one side may have alone."""

from collections.abc import Mapping
from typing import Any

WITH_DRAFT = ", with the draft"


def draft_model(worker: Any) -> Any:
    """A worker's draft model, if that has a cache of its own."""
    config = worker.vllm_config
    draft = worker.get_draft_model() if config.speculative_config else None
    layers = config.compilation_config.static_forward_context.values()
    return None if draft is None or set(layers).isdisjoint(draft.modules()) else draft


def draft_layers(worker: Any) -> set[str]:
    if (draft := draft_model(worker)) is None:
        return set()
    own = set(draft.modules()) - set(worker.get_model().modules())
    layers = worker.vllm_config.compilation_config.static_forward_context
    return {name for name, layer in layers.items() if layer in own}


def by_drafts(without: Mapping[str, str], whole: Mapping[str, str] | None) -> dict[str, str]:
    """Return methods by which two servers compare their drafts only if both have one.

    `without` leaves the draft out, and `whole` is None if there is none.
    """
    methods = {method + WITH_DRAFT: value for method, value in (whole or {}).items()}
    return methods | {f"{method}, drafts aside": value for method, value in without.items()}
