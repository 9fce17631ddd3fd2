"""An endpoint's settings. Flags, variables, TOML keys and the engines' keys derive from them."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from kvxfer.util import checks
from kvxfer.util.fields import Settings, path, setting

TRANSPORTS = ("auto", "rdma", "cuda-ipc", "shm", "tcp")
MTUS = (256, 512, 1024, 2048, 4096)
MAX_TCP_STREAMS = 32
MAX_QUEUE_PAIRS = 16


@dataclass(frozen=True, kw_only=True)
class Network(Settings):
    """How an endpoint reaches its peers. The defaults suit one host and most fabrics."""

    nics: Sequence[str] = setting(
        (),
        "The RDMA devices to use, each as `mlx5_0` or with its port as `mlx5_0:1`. Commas may"
        " separate them. By default they are the nearest to the GPU that reach the peer.",
    )
    gid_index: int | None = setting(
        None,
        "The index of the GID that RDMA uses. By default it is a routable RoCE v2 GID of this"
        " network namespace, or 0 on InfiniBand.",
        high=255,
    )
    traffic_class: int = setting(0, "The traffic class that RoCE packets carry.", high=255)
    service_level: int = setting(0, "The service level that InfiniBand packets carry.", high=15)
    partition_key: int | None = setting(
        None,
        "The InfiniBand partition to use, such as 0x8001. By default it is each port's first.",
        low=1,
        high=0xFFFF,
        parser=partial(int, base=0),
    )
    queue_pairs: int = setting(
        2,
        "The number of RDMA queue pairs on each pair of NICs. Of two endpoints' numbers, the"
        " larger holds.",
        low=1,
        high=MAX_QUEUE_PAIRS,
    )
    mtu: int | None = setting(
        None,
        "The RDMA path MTU in bytes. By default it is the smaller of the two ports' active MTUs.",
        choices=MTUS,
    )
    ib_timeout: int = setting(
        14,
        "A queue pair that gets no answer retries after `4.096 us * 2**ib_timeout`, six times.",
        low=1,
        high=31,
        flag=False,
    )
    relaxed_ordering: bool = setting(
        True, "Whether memory is registered with the NIC for relaxed PCIe ordering.", flag=False
    )
    gpu_memory: str = setting(
        "auto",
        "How a NIC reaches GPU memory: directly by `dmabuf` or `peermem`, or `staged` through host"
        " memory. `auto` takes the first of these that works.",
        choices=("auto", "dmabuf", "peermem", "staged"),
    )
    gpu_packing_mib: int = setting(
        256,
        "The GPU memory, in MiB, in which RDMA packs small fragments. Each queue pair takes 16, and"
        " those that find none left pack in host memory.",
        high=65536,
    )
    advertise: str | None = setting(
        None,
        "The host, or host:port, that the endpoint gives its peers as its `address`. By default it"
        " is the one that it listens on.",
    )
    data_port: int = setting(
        0,
        "The port at which a listening endpoint accepts TCP data streams. 0 takes any free port.",
        high=65535,
    )
    tcp_streams: int | None = setting(
        None,
        "The number of TCP data streams to each peer. By default it follows the number of cores.",
        low=1,
        high=MAX_TCP_STREAMS,
    )
    socket_dir: str = setting(
        tempfile.gettempdir,
        "The folder in which endpoints on one host meet to share memory. Containers must share it."
        " By default it is the system's temporary folder.",
        metavar="PATH",
        names_path=True,
        parser=lambda text: str(path(text)),
    )
    peer_timeout: float = setting(
        10.0, "A peer counts as dead after this many seconds of silence.", low=1
    )

    def __post_init__(self) -> None:
        nics = self.nics.split(",") if isinstance(self.nics, str) else self.nics
        names = (checks.text("each of nics", nic).strip() for nic in checks.sequence("nics", nics))
        object.__setattr__(self, "nics", tuple(filter(None, names)))
        if self.advertise is not None:
            checks.text("advertise", self.advertise)
        if not isinstance(self.socket_dir, str | os.PathLike):
            raise ValueError(f"socket_dir must be a path, not {self.socket_dir!r:.80}")
        object.__setattr__(self, "socket_dir", os.fspath(self.socket_dir))
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class TransferSettings(Settings):
    """What every command and every engine's adapter takes, beside a `Network`."""

    transport: str = setting("auto", "How the cache moves.", choices=TRANSPORTS)
    secret_file: Path | None = setting(None, "The shared secret. Default: $KVXFER_SECRET.")
    insecure: bool = setting(False, "Listen beyond loopback without a secret.")
    checksum: bool = setting(False, "Compare checksums of source and destination.")
    timeout: float = setting(120.0, "Seconds for a transfer, or a wait for blocks.", low=0.001)

    def options_with(self, network: Network) -> dict[str, Any]:
        """The keyword arguments of a `Sender` or a `Receiver`."""
        return {
            "transport": self.transport,
            "secret": Path(self.secret_file) if self.secret_file else None,
            "insecure": self.insecure,
            "checksum": self.checksum,
            "network": network,
        }


@dataclass(frozen=True, kw_only=True)
class EndpointSettings(Network, TransferSettings):
    """All that a command needs to open an endpoint and reach its peers."""

    device: str = setting(
        "auto", "Where the pool lives: cpu, cuda, cuda:N or gpu. auto prefers a GPU."
    )
    connect_timeout: float = setting(30.0, "Seconds to wait for the peer to answer.", low=0.001)

    def network(self) -> Network:
        return Network(**{field.name: getattr(self, field.name) for field in fields(Network)})

    def endpoint_options(self) -> dict[str, Any]:
        return self.options_with(self.network())


@dataclass(frozen=True, kw_only=True)
class CommandSettings(EndpointSettings):
    """Of a command that opens an endpoint, logs, and prints a report."""

    json: bool = setting(False, "Print the report as one JSON object.")
    log_format: str = setting("plain", "Of the lines on stderr.", choices=("plain", "json"))
    log_level: str = setting(
        "info", "The least that is logged.", choices=("debug", "info", "warning", "error")
    )
