"""Runs a Llama-family model on a paged pool: kvxfer's kernels for RoPE, the store and attention,
and transformers' own modules for the rest."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from kvxfer import CacheSpec, KVCache, kernels
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.geometry import load, load_config

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
DTYPES = ("bfloat16", "float16", "float32")


class Llama:
    """`spec` is the one given, with a fingerprint of the weights."""

    def __init__(self, name: str, spec: CacheSpec, device: str) -> None:
        config = load_config(name)
        if config.model_type not in MODEL_TYPES:
            kinds = ", ".join(MODEL_TYPES)
            raise ValueError(f"--model {name!r} is a {config.model_type}; kvxfer runs {kinds}")
        if spec.dtype not in DTYPES:
            raise ValueError(
                f"--model needs a --cache-dtype of {'/'.join(DTYPES)}, not {spec.dtype}"
            )
        if spec.scales:
            raise ValueError("--model has no scales: leave out --scales")
        if spec.tp_size > 1:
            raise ValueError(f"--model runs on one rank a side, not --tp {spec.tp_size}")
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.tokenizer = load(AutoTokenizer, name)
        model = load(AutoModelForCausalLM, name, dtype=getattr(torch, spec.dtype))
        self.spec = replace(spec, model=_fingerprint(model))
        self._model, self._device = model.to(device).eval(), device
        self._window = getattr(config, "sliding_window", None)
        eos = model.generation_config.eos_token_id
        self._eos = set(eos) if isinstance(eos, list) else {eos}

    def encode(self, prompt: str, max_new_tokens: int) -> list[int]:
        tokens: list[int] = self.tokenizer(prompt).input_ids
        if not tokens:
            raise ValueError(f"--prompt {prompt!r} has no tokens")
        if self._window and len(tokens) + max_new_tokens > self._window:
            raise ValueError(
                f"{len(tokens)} tokens and {max_new_tokens} new ones pass the model's sliding"
                f" window of {self._window}, which this workload does not apply"
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    @torch.no_grad()
    def forward(
        self,
        cache: KVCache,
        table: Table,
        tokens: Sequence[int],
        start: int,
        stored: Callable[[int], None] = lambda layer: None,
    ) -> int:
        """Compute `tokens`, which follow `start` cached ones, and return the likeliest next token.

        `stored(layer)` is called as soon as that layer's K and V are on their way to the pool.
        """
        model, size, count = self._model.model, cache.spec.block_size, len(tokens)
        blocks = self._tensor(table)
        rows = torch.arange(count, device=self._device)
        positions = rows + start
        slots = blocks[positions // size] * size + positions % size
        lengths = self._tensor([0, count]), blocks[None], self._tensor([start + count])
        # The model's own angles, with whatever scaling it has, for these positions alone.
        cos, sin = model.rotary_emb(torch.empty(0, device=self._device), positions[None])
        half = cos.shape[-1] // 2
        cos_sin = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=-1)

        hidden = model.embed_tokens(self._tensor(tokens))
        for number, layer in enumerate(model.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (
                project(normed).view(count, -1, cache.spec.head_dim)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            if hasattr(attention, "q_norm"):
                q, k = attention.q_norm(q), attention.k_norm(k)
            pools = _token_major(cache, number)
            kernels.rope_store(q, k, v, *pools, cos_sin, rows, slots)
            stored(number)
            mixed = kernels.paged_attention(
                q, cache.k[number], cache.v[number], *lengths, attention.scaling, cache.spec.layout
            )
            hidden = hidden + attention.o_proj(mixed.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return int(self._model.lm_head(model.norm(hidden[-1:])).argmax())

    def generate(
        self, cache: KVCache, table: Table, start: int, token: int, limit: int
    ) -> Iterator[int]:
        """Yield `token`, which follows `start` cached ones, and greedily those after it."""
        if not 0 <= token < self._model.config.vocab_size:
            raise ValueError(f"token {token} is not in the model's vocabulary")
        yield token
        for position in range(start, start + limit - 1):
            if token in self._eos:
                return
            token = self.forward(cache, table, [token], position)
            yield token

    def digest(self, cache: KVCache, table: Table, start: int, stop: int) -> str:
        """Hash the K and V of some tokens, alike for every block size and layout."""
        size, digest = cache.spec.block_size, hashlib.sha256()
        positions = torch.arange(start, stop, device=self._device)
        blocks = self._tensor(table)[positions // size]
        for layer in range(cache.spec.num_layers):
            for pool in _token_major(cache, layer):
                digest.update(_to_bytes(pool[blocks, positions % size]))
        return digest.hexdigest()

    def synchronize(self) -> None:
        if self._device != "cpu":
            torch.cuda.current_stream(self._device).synchronize()

    def _tensor(self, numbers: Any) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)


def _token_major(cache: KVCache, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
    k, v = cache.k[layer], cache.v[layer]
    return (k.transpose(1, 2), v.transpose(1, 2)) if cache.spec.layout == "HND" else (k, v)


def _to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().flatten().float().cpu().numpy().tobytes()


def _fingerprint(model: PreTrainedModel) -> str:
    """Tell fine-tunes apart by a sample of every weight, whatever the folder is called."""
    digest = hashlib.sha256(repr(sorted(model.config.rope_parameters.items())).encode())
    for _, weight in sorted(model.named_parameters()):
        digest.update(_to_bytes(weight.flatten()[:: weight.numel() // 1024 + 1]))
    return f"{model.config.model_type}-{digest.hexdigest()[:16]}"
