"""The settings of the commands that run a workload."""

from dataclasses import dataclass

from kvxfer.cache.spec import MAX_HEADS
from kvxfer.daemon.settings import (
    DEFAULT_ADDRESS,
    LAYOUTS,
    DecodeSettings,
    NodeSettings,
    PrefillSettings,
    ReceivingSettings,
)
from kvxfer.util.fields import Settings, setting

PATTERNS = ("contiguous", "scattered")


@dataclass(frozen=True, kw_only=True)
class WorkloadSettings(Settings):
    """What is sent: random data, or the cache of a model."""

    blocks_per_transfer: int | None = setting(None, "Blocks in a request. Default: 64.", low=1)
    num_queries: int = setting(4, "Requests in an iteration.", low=1, high=10_000)
    warmup_iters: int = setting(5, "Iterations that are checked but not timed.")
    benchmark_iters: int = setting(20, "Timed iterations.", low=1)
    pattern: str = setting("contiguous", "Where a request's blocks lie.", choices=PATTERNS)
    prompt: tuple[str, ...] = setting((), "The model's prompt, as typed. May be repeated.")
    max_new_tokens: int = setting(32, "The most tokens to generate.", low=1)
    chunk_tokens: int = setting(2048, "Prompt tokens that are computed and sent at once.", low=1)

    @property
    def request_blocks(self) -> int:
        return self.blocks_per_transfer or 64


@dataclass(frozen=True, kw_only=True)
class GeneratorSettings(WorkloadSettings):
    """How long a workload runs, and what it must reach."""

    duration: float | None = setting(None, "Keep going for so many seconds.", low=0.001)
    min_gb_per_s: float | None = setting(None, "Exit with status 1 below this throughput.")


@dataclass(frozen=True, kw_only=True)
class CheckerSettings(WorkloadSettings):
    """How decode takes a workload."""

    prefix_cache: bool = setting(False, "Let decode reuse the start of a model's earlier prompts.")


@dataclass(frozen=True, kw_only=True)
class DecodeRunSettings(DecodeSettings, CheckerSettings):
    """Of `kvxfer decode`."""


@dataclass(frozen=True, kw_only=True)
class PrefillRunSettings(PrefillSettings, GeneratorSettings):
    """Of `kvxfer prefill`."""

    to: str = setting(
        DEFAULT_ADDRESS, "Decode's --listen; with commas, one for each host.", metavar="HOST:PORT"
    )
    linger: float = setting(0.0, "Seconds to go on serving metrics, for a last scrape.")


@dataclass(frozen=True, kw_only=True)
class LoopbackSettings(ReceivingSettings, NodeSettings, CheckerSettings, GeneratorSettings):
    """Of `kvxfer loopback`."""

    prefill_tp: int | None = setting(None, "Default: --tp.", low=1, high=MAX_HEADS)
    decode_tp: int | None = setting(None, "Default: --tp.", low=1, high=MAX_HEADS)
    prefill_block_size: int | None = setting(None, "Default: --block-size.", low=1)
    decode_block_size: int | None = setting(None, "Default: --block-size.", low=1)
    prefill_layout: str | None = setting(None, "Default: --layout.", choices=LAYOUTS)
    decode_layout: str | None = setting(None, "Default: --layout.", choices=LAYOUTS)
