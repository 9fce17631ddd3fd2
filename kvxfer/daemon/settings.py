"""The daemons' settings. A workload adds its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvxfer.cache.group import ITEM_BYTES
from kvxfer.cache.spec import MAX_HEADS, MAX_LAYERS, CacheSpec
from kvxfer.settings import CommandSettings
from kvxfer.util.fields import Settings, setting

LAYOUTS = ("NHD", "HND")
DEFAULT_ADDRESS = "127.0.0.1:9882"
DECODE_BLOCKS = 2000
REFERENCE = CacheSpec(61, 1, 128, 64, "bfloat16", "HND", scales=True)
GEOMETRY = {
    "num_layers": "num_layers",
    "num_kv_heads": "kv_num_head",
    "head_dim": "head_dim",
    "block_size": "block_size",
    "dtype": "cache_dtype",
    "layout": "layout",
    "scales": "scales",
}
"""Fields of `CacheSpec`, and the names that settings and reports have for them."""


@dataclass(frozen=True, kw_only=True)
class PoolSettings(Settings):
    """The pool's shape. A prefill takes what is not given from its decode."""

    num_layers: int | None = setting(None, "Default: 61.", low=1, high=MAX_LAYERS)
    kv_num_head: int | None = setting(None, "Of the model. Default: 1.", low=1, high=MAX_HEADS)
    head_dim: int | None = setting(None, "Default: 128.", low=1)
    block_size: int | None = setting(None, "Tokens in a block. Default: 64.", low=1)
    cache_dtype: str | None = setting(
        None, "Default: bfloat16, or the model's.", choices=(*ITEM_BYTES, "fp8")
    )
    layout: str | None = setting(None, "Default: HND; NHD for a model.", choices=LAYOUTS)
    scales: bool | None = setting(None, "Scales beside K and V. Default: on, but for a model.")
    max_block_num: int | None = setting(
        None, "Blocks in the pool. Default: 2000 for decode, else what the workload needs.", low=1
    )
    tp: int | None = setting(
        None, "Tensor-parallel ranks, one a process. Default: torchrun's.", low=1, high=MAX_HEADS
    )
    model: str | None = setting(
        None, "Run this Hugging Face model.", metavar="NAME_OR_FOLDER", names_path=True
    )

    def geometry(self) -> dict[str, Any]:
        """The fields of a `CacheSpec` that were given."""
        given = {field: getattr(self, name) for field, name in GEOMETRY.items()}
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class NodeSettings(CommandSettings, PoolSettings):
    """What `decode`, `prefill` and `loopback` all take."""

    trace: Path | None = setting(
        None, "Write a Perfetto timeline of every layer.", metavar="FILE", created=True
    )


@dataclass(frozen=True, kw_only=True)
class DaemonSettings(NodeSettings):
    """What both daemons take."""

    metrics: str | None = setting(
        None, "Serve /metrics, /healthz and /readyz here.", metavar="HOST:PORT"
    )
    drain_timeout: float = setting(25.0, "Seconds for work in flight after SIGTERM.", low=0.001)
    socket: Path | None = setting(
        None, "Run no workload; let local programs attach here.", created=True
    )
    pool_size: str | None = setting(None, "The pool's size, such as 20GiB.", metavar="SIZE")


@dataclass(frozen=True, kw_only=True)
class ReceivingSettings(Settings):
    """How decode receives, alone or in `loopback`."""

    copy_at_end: bool = setting(False, "Copy once, after the last layer: for two pools on one GPU.")


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(ReceivingSettings, DaemonSettings):
    listen: str = setting(DEFAULT_ADDRESS, "Where prefill connects.", metavar="HOST:PORT")
    once: bool = setting(False, "Exit when one client has come and gone.")


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(DaemonSettings):
    listen: str | None = setting(
        None, "With --socket: where receivers ask for sends that have no `to`.", metavar="HOST:PORT"
    )
