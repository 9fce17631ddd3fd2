"""The NICs that a pool is registered with, how, and what a refusal says."""

import errno
import resource
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from kvxfer import CacheSpec, Network, SetupError
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.transport.base import Resources
from kvxfer.transport.rdma import gpu
from kvxfer.transport.rdma.nics import Nics
from kvxfer.transport.rdma.pool import Pool
from tests.transport.rdma.fakes import pool

MIB = 1 << 20
REMOTE_WRITE = 2


def pool_of(mebibytes, device=None):
    placement = dense_placement(CacheSpec(1, 1, 128, 64, "float32"), 16 * mebibytes, bool(device))
    return Memory(placement, (1 << 40,), device, None)


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "split_at_allocations", lambda _, address, size: [(address, size)])
    monkeypatch.setattr(gpu, "export_dmabuf", lambda *_: nullcontext((99, 512)))
    monkeypatch.setattr(gpu, "needs_flush", lambda _: False)


def open_nics(memory, **settings):
    network = Network(gpu_packing_mib=0, **settings)
    return Nics(Resources(memory, network, None, None, None, None, False))


def test_a_low_memlock_limit_is_named_and_nothing_stays_registered(verbs, sysfs, monkeypatch):
    sysfs.nic("mlx5_0"), sysfs.nic("mlx5_1")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    verbs.max_region = 8 * MIB
    verbs.refuse = lambda way, size: errno.ENOMEM if len(verbs.regions) == 6 else 0
    with pytest.raises(SetupError) as caught:
        open_nics(pool_of(32))
    for part in (str(32 * MIB), "mlx5_1", "memlock limit is 65536", "ulimit -l unlimited"):
        assert part in str(caught.value)
    assert not verbs.regions


@pytest.mark.parametrize(
    ("refused", "way", "tried"),
    [
        ((), "dmabuf", ["dmabuf"]),
        (("dmabuf",), "peermem", ["dmabuf", "plain"]),
        (("dmabuf", "plain"), "staged", ["dmabuf", "plain"]),
    ],
)
def test_gpu_memory_takes_the_best_way_that_works(verbs, fake_gpu, refused, way, tried):
    verbs.refuse = lambda way, size: errno.EFAULT if way in refused else 0
    registrations = pool(pool_of(1, device=0))
    found = registrations.on(verbs.nic())
    assert (found.way, verbs.tried) == (way, tried)
    iovas = {"dmabuf": [512], "peermem": [1 << 40], "staged": []}
    assert [span.iova for span in found.spans] == iovas[way]
    registrations.close()
    assert not verbs.regions


def test_rings_that_do_not_register_leave_the_pool_its_way(verbs, fake_gpu):
    verbs.refuse = lambda way, size: errno.EFAULT if size == 16 * MIB else 0
    rings = SimpleNamespace(ranges=[(1 << 50, 16 * MIB)])
    found = Pool(pool_of(1, device=0), rings, "auto", writable=True).on(verbs.nic())
    assert (found.way, len(found.spans), found.ring_spans) == ("dmabuf", 1, [])


def test_a_named_way_fails_with_size_device_cause_and_fix(verbs, fake_gpu):
    verbs.refuse = lambda way, size: errno.EFAULT if way == "plain" else 0
    with pytest.raises(SetupError) as caught:
        pool(pool_of(32, device=3), "peermem").on(verbs.nic())
    for part in (str(32 * MIB), "cuda:3", "mlx5_0", "Bad address", "nvidia-peermem", "staged"):
        assert part in str(caught.value)
    assert verbs.tried == ["plain"]


@pytest.mark.parametrize("writable", [False, True])
def test_only_a_receivers_pool_is_open_to_peers(verbs, writable):
    pool(pool_of(1), writable=writable).on(verbs.nic())
    (region,) = verbs.regions.values()
    assert region.access & 0xFE == writable * REMOTE_WRITE


def test_the_nearest_nics_that_work_are_offered_and_only_those_get_the_pool(
    verbs, sysfs, fake_gpu, monkeypatch
):
    switch = "pci0000:10/0000:10:01.0/0000:11:00.0"
    bus_id = sysfs.gpu(f"{switch}/0000:12:00.0/0000:13:00.0")
    monkeypatch.setattr(gpu, "bus_id", lambda _: bus_id)
    places = {
        "a": (f"{switch}/0000:12:01.0/0000:14:00.0", 0),
        "b": ("pci0000:10/0000:10:02.0/0000:15:00.0", 0),
        "c": ("pci0000:20/0000:20:01.0/0000:21:00.0", 0),
        "d": ("pci0000:80/0000:80:01.0/0000:81:00.0", 1),
    }
    ports = [sysfs.nic(name, pci=pci, numa=numa) for name, (pci, numa) in places.items()]
    assert [port.distance(bus_id) for port in ports] == [0, 1, 2, 3]

    def offered(nics, **how):
        return {each.info.name: each.info.distance for each in nics.survey(**how).offered}

    nics = open_nics(pool_of(1, device=0))
    assert offered(nics) == {"a": 0} and len(verbs.regions) == 1
    assert offered(nics, in_use=["c"]) == {"a": 0, "c": 2}
    assert offered(nics, wide=True) == {"a": 0, "b": 1, "c": 2, "d": 3}
    sysfs.nic("a", up=False)
    assert offered(nics) == {"b": 1}
    assert offered(open_nics(pool_of(1))) == {"b": 0, "c": 0, "d": 0}
    assert offered(open_nics(pool_of(1, device=0), nics="d,b:1")) == {"d": 0, "b": 0}
    verbs.foreign = {"a", "b"}
    assert offered(open_nics(pool_of(1, device=0))) == {"c": 0}
    verbs.foreign = set(places)
    with pytest.raises(SetupError, match="cannot open a, which needs /dev/infiniband"):
        open_nics(pool_of(1))
