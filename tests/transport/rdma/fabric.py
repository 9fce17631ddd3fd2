"""Endpoints on Soft-RoCE, and what can be done to their cables and devices."""

import ctypes
import itertools
import mmap
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kvxfer import CacheSpec, Network, SetupError
from kvxfer.transport.rdma import gpu, nic, ports
from kvxfer.transport.rdma.transport import Rdma
from tests.harness.endpoints import Remote, until

BLOCKS_16K = CacheSpec(4, 1, 128, 64, "bfloat16", layout="HND", scales=True)
BLOCKS_4K = CacheSpec(2, 2, 64, 16, "bfloat16")
ONE_CABLE = Network(nics="rxe0"), Network(nics="rxe1")
SWITCH = "pci0000:00/0000:00:01.0/0000:01:00.0"
GPU = "0000:02:00.0"


class Pair:
    """`setups` has, for each side, the calls to make in its process before its endpoint starts."""

    def __init__(self, fabric, spec, networks, blocks=32, *, setups=((), ()), **options):
        path, ends = options.pop("path", fabric.path), []
        for kind, network, calls in zip(("Sender", "Receiver"), networks, setups, strict=True):
            fabric.remotes.append(end := Remote())
            for call in calls:
                end.run(*call)
            ends.append(end.start(kind, spec, blocks, path, network=network, **options))
        self.sender, self.receiver = ends
        self.spec, self.blocks, self.seeds = spec, blocks, itertools.count()

    def start(self, *, shuffle=True):
        """Begin to move the whole pool, with the first layer ready."""
        seed, tokens = next(self.seeds), self.blocks * self.spec.block_size
        order = np.random.default_rng(seed).permutation if shuffle else np.arange
        id, src, dst = str(seed), order(self.blocks), order(self.blocks)
        self.sender.fill(src, tokens, seed)
        self.receiver.expect(id, dst, tokens, timeout=50)
        self.sender.send(id, self.receiver.address, src, tokens, timeout=50)
        self.sender.ready(id, [0])
        return SimpleNamespace(id=id, dst=dst, tokens=tokens, seed=seed)

    def finish(self, request):
        """Return "ok", with every byte checked, or the reason."""
        outcome = self.receiver.outcome(request.id)
        assert (self.sender.outcome(request.id) == "ok") == (outcome == "ok")
        assert outcome != "ok" or self.receiver.holds(request.dst, request.tokens, request.seed)
        return outcome

    def move(self, *, shuffle=True, midway=lambda: None):
        request = self.start(shuffle=shuffle)
        midway()
        self.sender.ready(request.id, range(1, self.spec.num_layers))
        return self.finish(request)

    def await_bytes(self, count=1):
        until(lambda: self.sender.metric("kvxfer_bytes_total") >= count)

    def why(self):
        return self.sender.api("connect", self.receiver.address)["why"]

    def sent_by(self, nic):
        return self.sender.metric("kvxfer_nic_bytes_total", nic=nic)

    def writes(self):
        return self.sender.metric("kvxfer_writes_total")


def ip(*lines, namespace=None):
    inside = ["-netns", namespace] if namespace else []
    subprocess.run(["ip", *inside, "-batch", "-"], input="\n".join(lines), text=True, check=True)


@contextmanager
def cable(harm, repair, number=1):
    """Give a function that harms a device's cable. Leaving repairs it."""
    try:
        yield lambda: ip(f"link set port{number} {harm}")
    finally:
        ip(f"link set port{number} {repair}")
        until(lambda: ports.Port(f"rxe{number}", 1).active)


@contextmanager
def two_rails(fabric):
    """Give a sender's and a receiver's networks. rxe2 reaches only rxe4, and rxe3 only rxe5."""
    numbers = range(2, 6)
    ip(*(f"link add rail{n} up type bridge" for n in (0, 1)))
    try:
        for n in numbers:
            ip(
                f"link add nic{n} mtu 9000 type veth peer name port{n} mtu 9000",
                f"link set port{n} master rail{n % 2} up",
                f"address add {('198.51.100', '203.0.113')[n % 2]}.{n}/24 dev nic{n}",
                f"link set nic{n} up",
            )
            subprocess.run(f"rdma link add rxe{n} type rxe netdev nic{n}".split(), check=True)
        until(lambda: all(ports.Port(f"rxe{n}", 1).active for n in numbers))
        yield Network(nics="rxe2,rxe3"), Network(nics="rxe4,rxe5")
    finally:
        fabric.__exit__()  # Soft-RoCE keeps a device for as long as it is open
        ip(*(f"link delete nic{n}" for n in numbers), "link delete rail0", "link delete rail1")
        until(lambda: len(ports.list_ports()) == 2)


class Topology:
    """A sysfs for one endpoint: real devices, at PCI addresses and with files of our choosing."""

    def __init__(self, root, near=(), far=()):
        self.root, self._near = Path(root), near
        (place := self.root / "devices" / SWITCH / GPU).mkdir(parents=True)
        (self.root / "bus/pci/devices").mkdir(parents=True)
        (self.root / "bus/pci/devices" / GPU).symlink_to(place)
        for name in (*near, *far):
            self.add(name)

    @property
    def setup(self):
        return use_sysfs, self.root

    def add(self, name):
        device = self.root / "class/infiniband" / name
        (device / "ports/1").mkdir(parents=True)
        for real in Path(f"/sys/class/infiniband/{name}/ports/1").iterdir():
            (device / "ports/1" / real.name).symlink_to(real)
        place = self.root / "devices" / (SWITCH if name in self._near else "pci0000:80") / name
        place.mkdir(parents=True, exist_ok=True)
        (device / "device").symlink_to(place)

    def remove(self, name):
        """Moved aside, so that a later one cannot get its inode."""
        (self.root / "class/infiniband" / name).rename(self.root / f"removed-{name}")

    def replace(self, name, entry, files):
        (link := self.root / f"class/infiniband/{name}/ports/1" / entry).unlink()
        for file, text in files.items():
            (link / file).parent.mkdir(exist_ok=True)
            (link / file).write_text(text)


# These run in an endpoint's process.


def use_sysfs(_, root):
    ports.SYSFS = root


def stand_in(_, name, value):
    """Set a variable of stand_in.c."""
    if isinstance(value, str):
        (ctypes.c_char * 64).in_dll(ctypes.CDLL(None), f"stand_in_{name}").value = value.encode()
    else:
        ctypes.c_int.in_dll(ctypes.CDLL(None), f"stand_in_{name}").value = value


def disown(_, device):
    ctypes.CDLL(None).stand_in_disown(device.encode())


def play_gpu(end, unreachable=(), flushes=True):
    """Have the transport take the host pool for a GPU's, which NICs reach by `peermem`.

    `end.gpu_log` lists the flushes and the destroyed queue pairs. NICs that are `unreachable` fail
    their test read. Without `flushes`, the GPU needs a flush that its driver cannot make.
    """
    end.gpu_log, start, fence = [], Rdma.__init__, nic.Nic._fence
    prove = nic.Nic.prove_readable

    def on_gpu(self, resources):
        object.__setattr__(resources, "memory", replace(resources.memory, gpu=0))
        start(self, resources)

    def allocate(_, size):
        memory = mmap.mmap(-1, size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return SimpleNamespace(address=address, size=size, memory=memory)

    def no_dmabuf(*_):
        raise SetupError("the GPU's driver exports no dma-buf")

    def prove_readable(self, *args):
        if self.port.name in unreachable:
            raise SetupError(f"a test read by {self.port.name} did not complete")
        prove(self, *args)

    Rdma.__init__, nic.Nic.prove_readable = on_gpu, prove_readable
    nic.Nic._fence = lambda *args: (fence(*args), end.gpu_log.append("destroyed"))
    gpu.bus_id, gpu.export_dmabuf, gpu.DeviceMemory = lambda _: GPU, no_dmabuf, allocate
    gpu.split_at_allocations = lambda _, address, size: [(address, size)]
    gpu.needs_flush, gpu.can_flush = lambda _: True, lambda _: flushes
    gpu.flush_writes = lambda _: end.gpu_log.append("flushed")


def small_rings(**settings):
    """Soft-RoCE pins what a GPU would hold, and is slow at it."""
    return Network(**{"gpu_packing_mib": 64} | settings)
