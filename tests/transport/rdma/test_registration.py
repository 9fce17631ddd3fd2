"""How a pool is registered, and what a refusal says."""

import errno
import resource
from contextlib import nullcontext

import pytest

from kvxfer import CacheSpec, SetupError
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.transport.rdma import gpu
from kvxfer.transport.rdma.pool import Pool

MIB = 1 << 20
REMOTE_WRITE = 2


def pool_of(mebibytes, device=None):
    placement = dense_placement(CacheSpec(1, 1, 128, 64, "float32"), 16 * mebibytes, bool(device))
    return Memory(placement, (1 << 40,), device, None)


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "split_at_allocations", lambda _, address, size: [(address, size)])
    monkeypatch.setattr(gpu, "export_dmabuf", lambda *_: nullcontext((99, 512)))


def test_a_low_memlock_limit_is_named_and_nothing_stays_registered(verbs, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    verbs.max_region = 8 * MIB
    verbs.refuse = lambda way, size: errno.ENOMEM if len(verbs.regions) == 6 else 0
    with pytest.raises(SetupError) as caught:
        Pool(pool_of(32), [verbs.nic("mlx5_0"), verbs.nic("mlx5_1")], "auto", writable=True)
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
    nic = verbs.nic()
    pool = Pool(pool_of(1, device=0), [nic], "auto", writable=True)
    assert (pool.way, verbs.tried, len(pool.refusals)) == (way, tried, len(refused))
    iovas = {"dmabuf": [512], "peermem": [1 << 40], "staged": []}
    assert [span.iova for span in pool.spans(nic)] == iovas[way]
    pool.close()
    assert not verbs.regions


def test_a_named_way_fails_with_size_device_cause_and_fix(verbs, fake_gpu):
    verbs.refuse = lambda way, size: errno.EFAULT if way == "plain" else 0
    with pytest.raises(SetupError) as caught:
        Pool(pool_of(32, device=3), [verbs.nic()], "peermem", writable=True)
    for part in (str(32 * MIB), "cuda:3", "mlx5_0", "Bad address", "nvidia-peermem", "staged"):
        assert part in str(caught.value)
    assert verbs.tried == ["plain"]


@pytest.mark.parametrize("writable", [False, True])
def test_only_a_receivers_pool_is_open_to_peers(verbs, writable):
    Pool(pool_of(1), [verbs.nic()], "auto", writable=writable)
    (region,) = verbs.regions.values()
    assert region.access & 0xFE == writable * REMOTE_WRITE
