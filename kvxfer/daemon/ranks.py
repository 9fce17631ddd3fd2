"""Which rank a process is, and the ports and device that follow from that."""

import os
import re
from dataclasses import dataclass

from kvxfer.control.address import format_address, parse_address
from kvxfer.gpu.driver import NoSuchGpu, is_installed


@dataclass(frozen=True)
class Rank:
    """`local` counts from 0 on each host. The ranks of one job share a `job`."""

    number: int = 0
    size: int = 1
    local: int = 0
    job: str = ""

    @classmethod
    def from_environment(cls, tp: int | None) -> "Rank":
        """Read torchrun's variables, and check them against `--tp`."""
        size = _variable("WORLD_SIZE", 1)
        if tp is not None and tp != size:
            raise ValueError(
                f"--tp {tp} needs one process a rank, but WORLD_SIZE is {size}: start it as"
                f" `torchrun --nproc-per-node {tp} -m kvxfer ...`"
            )
        number = _variable("RANK", 0)
        if number >= size:
            raise ValueError(f"RANK must be below WORLD_SIZE, {size}, not {number}")
        names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
        job = "/".join(os.environ.get(name, "") for name in names)
        return cls(number, size, _variable("LOCAL_RANK", number), job)

    def port(self, first: int) -> int:
        """This rank's port, given that of its host's first rank. 0 stays 0."""
        if first + self.local > 65535:
            raise ValueError(f"port {first} leaves no port for rank {self.number}")
        return first and first + self.local

    def address(self, first: str) -> str:
        host, port = parse_address(first)
        return format_address(host, self.port(port))


def read_hosts(to: str) -> list[str]:
    """Split `--to` at its commas. Raises ValueError for a bad address, before any is dialed."""
    hosts = [host.strip() for host in to.split(",")]
    for host in hosts:
        parse_address(host)
    return hosts


def rank_addresses(hosts: list[str], size: int) -> list[str]:
    """Return every rank's address, given the first rank's on each host."""
    if size % len(hosts):
        raise ValueError(f"--to lists {len(hosts)} addresses, but decode has {size} ranks")
    return [Rank(local=n).address(host) for host in hosts for n in range(size // len(hosts))]


def may_use_gpu(device: str, transport: str) -> bool:
    """Whether `pick_device` will look for a GPU. This does not start CUDA, so forking is safe."""
    if not re.fullmatch(r"auto|cpu|(cuda|gpu)(:\d+)?", device):
        raise ValueError(f"--device must be auto, cpu, gpu, cuda or cuda:N, not {device!r}")
    if device != "auto":
        return device != "cpu"
    return transport != "shm" and is_installed()


def pick_device(device: str, transport: str = "auto", local_rank: int = 0) -> str:
    """Turn `--device` into `cpu` or `cuda:N`. The ranks of a host take its GPUs in turn."""
    if not may_use_gpu(device, transport):
        return "cpu"
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and not count:
        return "cpu"
    index = int(device.partition(":")[2] or local_rank % max(count, 1))
    if index >= count:
        raise NoSuchGpu(f"--device {device}: torch {torch.__version__} finds {count} GPUs here")
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)
