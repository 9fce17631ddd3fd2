"""What in an engine's model decides a cache's bytes, and when that changes."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from importlib.metadata import version
from typing import Any, NamedTuple

from kvxfer.integrations.common.checkpoint import Checkpoint, sample_checkpoints
from kvxfer.integrations.common.digests import digest, digest_configuration
from kvxfer.integrations.common.weights import (
    Sample,
    digest_weights,
    sample_weights,
    without_experts,
)
from kvxfer.integrations.vllm.cache_format import WIDE, cache_format
from kvxfer.integrations.vllm.drafts import WITH_DRAFT, by_drafts, draft_layers, draft_model
from kvxfer.integrations.vllm.engine import cache_dtype
from kvxfer.integrations.vllm.internals import watch
from kvxfer.integrations.vllm.reading import read_scales
from kvxfer.integrations.vllm.scales import Scales
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.protocol.contents import Contents

log = logging.getLogger(__name__)
# Whatever changes weights reaches the workers through the first two. Programs that go around the
# engine still have to call the third.
_MAY_CHANGE_WEIGHTS = ("collective_rpc", "wake_up", "reset_prefix_cache")
_READ_ONLY_CALLS = ("has_incomplete_weight_update", "compute_weight_checksums")


class _Worker(NamedTuple):
    weights: Sample
    draft_weights: Sample
    draft_layers: set[str]
    scales: Scales
    dtypes: dict[str, str]
    long_rope: bool
    configuration: str


class Model:
    """Lives in the scheduler. `core` is vLLM's EngineCore, whose workers have loaded the model."""

    def __init__(self, config: Any, core: Any, background: Executor, settings: Settings) -> None:
        self._config, self._core, self._settings = config, core, settings
        self._stale = False
        self._adapters: set[tuple[str, str]] = set()
        self._replaced_adapters: set[str] = set()
        self._held_with: dict[str, str] = {}
        self._contents, has_draft = self._read()
        self._at_start = self._contents
        models = [config.model_config]
        if has_draft:
            models.append(config.speculative_config.draft_model_config)
        load = config.load_config.load_format, config.load_config.download_dir
        files = [Checkpoint(m.model, getattr(m.revision, "resolved", None), *load) for m in models]
        # vLLM's id for this server is the time at which it was configured.
        self._checkpoint = background.submit(_sample_files, files, int(config.instance_id))
        for method in _MAY_CHANGE_WEIGHTS:
            watch(core, method, self._called)
        watch(core, "add_lora", self._adapter_added)

    @property
    def contents(self) -> Contents | None:
        """As of the last `refresh`. None for a moment after the start, while files are read."""
        if not self._checkpoint.done():
            return None
        if (weights := self._contents["weights"]) == self._at_start["weights"]:
            weights = _best_first(self._checkpoint.result() | weights)
        return self._contents | {"weights": weights}

    def wanted(self, contents: Contents) -> Contents:
        """What a prefill's contents must match, given our own."""
        unchecked = () if self._settings.check_weights else ("weights", "precision")
        wanted = {name: methods for name, methods in contents.items() if name not in unchecked}
        if self._settings.quantize and self._scales_are_as_at_start:
            dtype = cache_dtype(self._config, "auto")
            wanted["cache format"] = {WIDE: dtype, **contents["cache format"]}
        return wanted

    def refresh(self) -> Callable[[Any], bool] | None:
        """If something has changed, return a test of which requests it concerns.

        The workers must be awake.
        """
        replaced, self._replaced_adapters = self._replaced_adapters, set()
        if self._stale:
            self._stale, before = False, self._contents
            self._contents = self._read()[0]
            if self._settings.quantize and not self._scales_are_as_at_start:
                log.warning("the cache's scales have changed: quantize is off until a restart")
            if self._contents != before:
                return lambda _: True
        if replaced:
            return lambda request: getattr(request.lora_request, "lora_name", None) in replaced
        return None

    @property
    def _scales_are_as_at_start(self) -> bool:
        """The workers have told their peers of those, and quantize with no others."""
        return self._contents["cache format"] == self._at_start["cache format"]

    def _called(self, method: object = None, *_: object, **__: object) -> None:
        self._stale |= method not in _READ_ONLY_CALLS

    def _adapter_added(self, lora_request: Any) -> None:
        # vLLM's prefix cache knows an adapter by these two alone.
        key = lora_request.lora_name, lora_request.lora_path
        if key in self._adapters:
            self._replaced_adapters.add(lora_request.lora_name)
        self._adapters.add(key)

    def _read(self) -> tuple[dict[str, dict[str, str]], bool]:
        began, config = time.monotonic(), self._config
        workers: list[_Worker] = self._core.model_executor.collective_rpc(_read_worker)
        weights, model = digest_weights(w.weights for w in workers), config.model_config
        draft = digest_weights(worker.draft_weights for worker in workers)
        alone, whole = self._in_memory(weights), self._in_memory(weights | draft)
        rope = getattr(model.hf_text_config, "rope_parameters", None)
        quantized = digest_configuration(
            [model.quantization_config, getattr(model.hf_config, "quantization_config", 0)]
        )
        contents = {
            "weights": by_drafts(alone, whole if draft else None) | whole,
            "precision": {"value": f"{model.dtype} {model.quantization} {quantized}"},
            # Each release of these adds keys, so others have only the most telling one in common.
            "configuration": {
                f"vLLM {version('vllm')} with transformers {version('transformers')}": (
                    workers[0].configuration
                ),
                "RoPE": digest(rope),
            },
            "long RoPE": {"value": str(any(worker.long_rope for worker in workers))},
            "cache format": cache_format(
                cache_dtype(config),
                {name: dtype for worker in workers for name, dtype in worker.dtypes.items()},
                {name: parts for worker in workers for name, parts in worker.scales.items()},
                {name for worker in workers for name in worker.draft_layers},
            ),
        }
        log.info("sampled the model in %.2f s: %s", time.monotonic() - began, contents)
        return contents, bool(draft)

    def _in_memory(self, weights: dict[str, str]) -> dict[str, str]:
        parallel, held = self._config.parallel_config, digest(weights)
        dense = digest(without_experts(weights))
        if parallel.data_parallel_size == 1:
            return {"memory": held, "memory without experts": dense}
        # Other engines hold some of the experts. The rest stands for them, unless ours alone have
        # changed, and not because a load balancer has moved them.
        if parallel.enable_eplb or self._held_with.setdefault(dense, held) == held:
            return {"memory without experts": dense}
        return {"memory of one engine": held}


def _sample_files(files: list[Checkpoint], started_ns: int) -> dict[str, str]:
    """The model's come first, and then any draft's."""
    whole = sample_checkpoints(files, started_ns)
    if len(files) == 1:
        return by_drafts(whole, None) | whole
    return by_drafts(sample_checkpoints(files[:1], started_ns), whole) | whole


def _best_first(methods: dict[str, str]) -> dict[str, str]:
    """Two drafts must be compared in memory, if not by their files, before they are left aside."""
    return {name: methods[name] for name in methods if name.endswith(WITH_DRAFT)} | methods


def _read_worker(worker: Any) -> _Worker:
    """Runs in each of vLLM's workers."""
    config, model, draft = worker.vllm_config, worker.get_model(), draft_model(worker)
    layers = config.compilation_config.static_forward_context
    scales = read_scales(layers, layers)
    return _Worker(
        sample_weights(model),
        {} if draft is None else sample_weights(draft, "draft"),
        draft_layers(worker),
        {name: parts for name, parts in scales.items() if parts != [[1], [1]]},
        {
            name: cache_dtype(config, layer.kv_cache_dtype)
            for name, layer in layers.items()
            if isinstance(getattr(layer, "kv_cache_dtype", None), str)
        },
        # Phi-3 and its kin choose their frequencies by max_model_len.
        any(getattr(module, "use_long_rope", False) for module in model.modules()),
        digest_configuration(config.model_config.hf_config.to_dict()),
    )
