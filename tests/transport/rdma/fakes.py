"""A sysfs and a pyverbs for decisions that depend on hardware, and a NIC for the real workers."""

import ctypes
import errno
import itertools
from ipaddress import IPv6Address
from types import SimpleNamespace

from kvxfer import Network
from kvxfer.bench.rdma_rig import BOUNCE_KEY, RING_KEY
from kvxfer.transport.rdma import gids, nic, nics, ports
from kvxfer.transport.rdma.pool import Pool
from kvxfer.transport.rdma.rings import Rings

V1, V2 = "IB/RoCE v1", "RoCE v2"
LOCAL_PROTECTION_ERROR = 4


class Sysfs:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.addresses = {}
        """By interface, those of this network namespace."""
        monkeypatch.setattr(ports, "SYSFS", root)
        monkeypatch.setattr(ports, "own_gids", self._own_gids)

    def _own_gids(self):
        return {name: gids.of_interface(each) for name, each in self.addresses.items()}

    def pci(self, path, numa):
        folder = self.root / "devices" / path
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "numa_node").write_text(f"{numa}\n")
        return folder

    def gpu(self, path, numa=0):
        link = self.root / "bus/pci/devices" / path.rpartition("/")[2]
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(self.pci(path, numa))
        return link.name

    def nic(self, name, gids=None, *, port=1, up=True, layer="Ethernet", pci=None, numa=0):
        device = self.root / "class/infiniband" / name
        files = {"state": "4: ACTIVE" if up else "1: DOWN", "link_layer": layer}
        for index, (address, kind) in (gids or {0: ("::ffff:10.0.0.1", V2)}).items():
            files[f"gids/{index}"] = IPv6Address(address).exploded
            files[f"gid_attrs/types/{index}"] = kind
            files[f"gid_attrs/ndevs/{index}"] = name
            self.addresses.setdefault(name, []).append(address)
        for file, text in files.items():
            path = device / f"ports/{port}" / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        if pci:
            (device / "device").symlink_to(self.pci(pci, numa))
        return ports.Port(name, port)


class PyverbsError(Exception):
    def __init__(self, error_code):
        self.error_code = error_code


class Verbs:
    """Keeps a table of registrations. `refuse(way, size)` gives an errno, or 0."""

    def __init__(self, monkeypatch):
        self.regions, self.tried, self.max_region = {}, [], 2**64 - 1
        self.refuse = lambda way, size: 0
        self.foreign = set()
        """The devices that do not open."""
        self._keys = itertools.count(BOUNCE_KEY + 1)
        names = SimpleNamespace(
            PyverbsError=PyverbsError,
            Context=self._context,
            PD=lambda context: None,
            MR=lambda pd, size, access, address: self._register("plain", address, size, access),
            DmaBufMR=lambda pd, size, access, fd, at: self._register("dmabuf", at, size, access),
        )
        monkeypatch.setattr(nic, "pyverbs", lambda: names)
        monkeypatch.setattr(nics, "protect_from_forks", lambda: None)
        monkeypatch.setattr(nic.Nic, "prove_readable", lambda *_: None)

    def nic(self, name="mlx5_0"):
        return nic.Nic(ports.Port(name, 1), Network(), {})

    def _context(self, name):
        if name in self.foreign:
            raise PyverbsError(errno.EPERM)
        return SimpleNamespace(
            cmd_fd=-1,
            query_device=lambda: SimpleNamespace(max_mr_size=self.max_region),
            query_port=lambda _: SimpleNamespace(active_mtu=3, max_msg_sz=2**31, lid=0, flags=0),
            close=lambda: None,
        )

    def _register(self, way, iova, size, access):
        self.tried.append(way)
        if code := errno.EINVAL if size > self.max_region else self.refuse(way, size):
            raise PyverbsError(code)
        key = next(self._keys)
        self.regions[key] = SimpleNamespace(iova=iova, size=size, access=access)
        return SimpleNamespace(lkey=key, rkey=key, close=lambda: self.regions.pop(key))


class Wire:
    """Plays the NIC for a Rig: it copies a write only if both keys cover it."""

    def __init__(self, spans=(), copy=ctypes.memmove):
        self.spans, self.copy, self.sizes = {span.key: span for span in spans}, copy, []
        u64, u32 = ctypes.c_uint64, ctypes.c_uint32
        self._function = ctypes.CFUNCTYPE(ctypes.c_int, u64, u32, u64, u32, u32)(self._write)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def _write(self, source, local_key, target, remote_key, size):
        self.sizes.append(size)
        if {local_key, remote_key} <= {BOUNCE_KEY, RING_KEY}:
            (self.copy if RING_KEY in (local_key, remote_key) else ctypes.memmove)(
                target, source, size
            )
            return 0
        addresses = []
        for iova, key in ((target, remote_key), (source, local_key)):
            span = self.spans.get(key)
            if span is None or not 0 <= iova - span.iova <= span.size - size:
                return LOCAL_PROTECTION_ERROR
            addresses.append(span.address + iova - span.iova)
        self.copy(*addresses, size)
        return 0


def pool(memory, way="auto", *, writable=True):
    return Pool(memory, Rings(None, Network()), way, writable=writable)
