"""Every setting of the daemons, declared once for its flag, its variable and its key in a file."""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from kvxfer.cache.spec import ITEM_BYTES, MAX_HEADS, MAX_LAYERS, CacheSpec
from kvxfer.settings import GPU_MEMORY, MAX_LANES, MTUS, TRANSPORTS, Network

T = TypeVar("T")
LAYOUTS = ("NHD", "HND")
PATTERNS = ("contiguous", "scattered")
DEFAULT_ADDRESS = "127.0.0.1:9882"
DECODE_BLOCKS = 2000
REFERENCE = CacheSpec(61, 1, 128, 64, "bfloat16", "HND", scales=True)


def setting(
    default: T,
    help: str,
    *,
    choices: Collection[object] = (),
    low: float = 0,
    high: float = 2**31 - 1,
    metavar: str | None = None,
) -> T:
    """Declare a field of a `Settings` class. A number must lie from `low` to `high`."""
    about = {"help": help, "choices": choices, "low": low, "high": high, "metavar": metavar}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, each a field made by `setting`."""


@dataclass(frozen=True, kw_only=True)
class LinkSettings(Settings):
    """How an end reaches its peers."""

    transport: str = setting("auto", "How the cache moves.", choices=TRANSPORTS)
    device: str = setting(
        "auto", "Where the pool lives: cpu, cuda, cuda:N or gpu. auto prefers a GPU."
    )
    secret_file: Path | None = setting(None, "The shared secret. Default: $KVXFER_SECRET.")
    insecure: bool = setting(False, "Listen beyond loopback without a secret.")
    checksum: bool = setting(False, "Compare checksums of source and destination.")
    timeout: float = setting(120.0, "Seconds for a transfer, or a wait for blocks.", low=0.001)
    connect_timeout: float = setting(30.0, "Seconds to wait for the peer to answer.", low=0.001)
    peer_timeout: float = setting(10.0, "Seconds of silence that mean a dead peer.", low=1)
    nics: str | None = setting(None, "RDMA devices, as mlx5_0,mlx5_1:1. Default: the nearest.")
    gid_index: int | None = setting(None, "Default: a routable RoCE v2 GID.", high=255)
    traffic_class: int = setting(0, "RoCE traffic class.", high=255)
    service_level: int = setting(0, "InfiniBand service level.", high=15)
    mtu: int | None = setting(None, "RDMA path MTU. Default: the ports'.", choices=MTUS)
    gpu_memory: str = setting("auto", "How a NIC reaches GPU memory.", choices=GPU_MEMORY)
    advertise: str | None = setting(None, "The host, or host:port, that peers should use.")
    data_port: int = setting(0, "The port of TCP data streams; 0 for any.", high=65535)
    tcp_streams: int | None = setting(None, "TCP streams for each peer.", low=1, high=MAX_LANES)
    socket_dir: Path | None = setting(None, "Where ends on one host meet to share memory.")

    def network(self) -> Network:
        names = {field.name for field in fields(Network)}
        given = {k: v for k, v in vars(self).items() if k in names and v is not None}
        if self.socket_dir:
            given["socket_dir"] = str(self.socket_dir)
        return Network(**given)

    def end_options(self) -> dict[str, Any]:
        """The keyword arguments that these settings give a `Sender` or a `Receiver`."""
        return {
            "transport": self.transport,
            "secret": self.secret_file,
            "insecure": self.insecure,
            "checksum": self.checksum,
            "network": self.network(),
        }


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

    def geometry(self) -> dict[str, Any]:
        """The fields of a `CacheSpec` that were given."""
        given = {
            "num_layers": self.num_layers,
            "num_kv_heads": self.kv_num_head,
            "head_dim": self.head_dim,
            "block_size": self.block_size,
            "dtype": self.cache_dtype,
            "layout": self.layout,
            "scales": self.scales,
        }
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class WorkloadSettings(Settings):
    """What is sent: random data, or the cache of a model."""

    blocks_per_transfer: int | None = setting(None, "Blocks in a request. Default: 64.", low=1)
    num_queries: int = setting(4, "Requests in an iteration.", low=1, high=10_000)
    warmup_iters: int = setting(5, "Iterations that are checked but not timed.")
    benchmark_iters: int = setting(20, "Timed iterations.", low=1)
    pattern: str = setting("contiguous", "Where a request's blocks lie.", choices=PATTERNS)
    model: str | None = setting(None, "Run this Hugging Face model.", metavar="NAME_OR_FOLDER")
    prompt: tuple[str, ...] = setting((), "The model's prompt, as typed. May be repeated.")
    max_new_tokens: int = setting(32, "The most tokens to generate.", low=1)
    chunk_tokens: int = setting(2048, "Prompt tokens that are computed and sent at once.", low=1)

    @property
    def request_blocks(self) -> int:
        return self.blocks_per_transfer or 64


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    """What is printed."""

    json: bool = setting(False, "Print the report as one JSON object.")
    log_format: str = setting("plain", "Of the lines on stderr.", choices=("plain", "json"))
    log_level: str = setting(
        "info", "The least that is logged.", choices=("debug", "info", "warning", "error")
    )


@dataclass(frozen=True, kw_only=True)
class SharedSettings(OutputSettings, LinkSettings, PoolSettings, WorkloadSettings):
    """What `decode`, `prefill` and `loopback` all take."""

    trace: Path | None = setting(None, "Write a Perfetto timeline of every layer.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class ServingSettings(Settings):
    """What both daemons take."""

    metrics: str | None = setting(
        None, "Serve /metrics, /healthz and /readyz here.", metavar="HOST:PORT"
    )
    drain_timeout: float = setting(25.0, "Seconds for work in flight after SIGTERM.", low=0.001)
    socket: Path | None = setting(None, "Run no workload; let local programs attach here.")
    pool_size: str | None = setting(None, "The pool's size, such as 20GiB.", metavar="SIZE")


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """How long a workload runs, and what it must reach."""

    duration: float | None = setting(None, "Keep going for so many seconds.", low=0.001)
    min_gb_per_s: float | None = setting(None, "Exit with status 1 below this throughput.")


@dataclass(frozen=True, kw_only=True)
class ReceivingSettings(Settings):
    """How decode receives, alone or in `loopback`."""

    copy_at_end: bool = setting(False, "Copy once, after the last layer: for two ends on one GPU.")
    prefix_cache: bool = setting(False, "Let decode reuse the start of a model's earlier prompts.")


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(ReceivingSettings, SharedSettings, ServingSettings):
    """Of `kvxfer decode`."""

    listen: str = setting(DEFAULT_ADDRESS, "Where prefill connects.", metavar="HOST:PORT")
    once: bool = setting(False, "Exit when one client has come and gone.")


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(RunSettings, SharedSettings, ServingSettings):
    """Of `kvxfer prefill`."""

    to: str = setting(
        DEFAULT_ADDRESS, "Decode's --listen; with commas, one for each host.", metavar="HOST:PORT"
    )
    listen: str | None = setting(
        None, "With --socket: where receivers ask for sends that have no `to`.", metavar="HOST:PORT"
    )
    linger: float = setting(0.0, "Seconds to go on serving metrics, for a last scrape.")


@dataclass(frozen=True, kw_only=True)
class LoopbackSettings(ReceivingSettings, RunSettings, SharedSettings):
    """Of `kvxfer loopback`."""

    prefill_tp: int | None = setting(None, "Default: --tp.", low=1, high=MAX_HEADS)
    decode_tp: int | None = setting(None, "Default: --tp.", low=1, high=MAX_HEADS)
    prefill_block_size: int | None = setting(None, "Default: --block-size.", low=1)
    decode_block_size: int | None = setting(None, "Default: --block-size.", low=1)
    prefill_layout: str | None = setting(None, "Default: --layout.", choices=LAYOUTS)
    decode_layout: str | None = setting(None, "Default: --layout.", choices=LAYOUTS)
