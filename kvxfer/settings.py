"""Settings of the network between two ends."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvxfer.util import checks

TRANSPORTS = ("auto", "rdma", "cuda-ipc", "shm", "tcp")
GPU_MEMORY = ("auto", "dmabuf", "peermem", "staged")
MTUS = (256, 512, 1024, 2048, 4096)
MAX_LANES = 32


@dataclass(frozen=True, kw_only=True)
class Network:
    """How an end reaches its peers. The defaults suit one host and most fabrics."""

    nics: Sequence[str] = ()
    """RDMA devices, as `mlx5_0` or `mlx5_0:1`. Default: the active ones nearest the GPU."""
    gid_index: int | None = None
    """Default: a routable RoCE v2 GID, or 0 on InfiniBand."""
    traffic_class: int = 0
    service_level: int = 0
    mtu: int | None = None
    """Default: the smaller of the two ports' active MTUs."""
    ib_timeout: int = 14
    """A queue pair retries after 4.096 us * 2**ib_timeout, six times."""
    relaxed_ordering: bool = True
    gpu_memory: str = "auto"
    """How a NIC reaches GPU memory: `dmabuf`, `peermem`, or `staged` through the host."""
    advertise: str | None = None
    """The host, or host:port, that `address` reports. Default: the one listened on."""
    data_port: int = 0
    """Where the listening end accepts TCP data streams. Default: any free port."""
    tcp_streams: int | None = None
    """Streams for each peer. Default: from the number of cores."""
    socket_dir: str = field(default_factory=tempfile.gettempdir)
    """Where ends on one host meet to pass descriptors. Containers must share it."""
    peer_timeout: float = 10.0
    """Seconds of silence after which a peer counts as dead."""

    def __post_init__(self) -> None:
        nics = self.nics.split(",") if isinstance(self.nics, str) else self.nics
        object.__setattr__(self, "nics", tuple(nic.strip() for nic in nics if nic.strip()))
        if self.gid_index is not None:
            checks.integer("gid_index", self.gid_index, 0, 255)
        checks.integer("traffic_class", self.traffic_class, 0, 255)
        checks.integer("service_level", self.service_level, 0, 15)
        if self.mtu is not None:
            checks.choice("mtu", self.mtu, MTUS)
        checks.integer("ib_timeout", self.ib_timeout, 1, 31)
        checks.choice("gpu_memory", self.gpu_memory, GPU_MEMORY)
        checks.integer("data_port", self.data_port, 0, 65535)
        if self.tcp_streams is not None:
            checks.integer("tcp_streams", self.tcp_streams, 1, MAX_LANES)
        if checks.seconds("peer_timeout", self.peer_timeout) < 1:
            raise ValueError(f"peer_timeout must be at least 1 second, not {self.peer_timeout!r}")
