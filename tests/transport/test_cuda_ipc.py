"""cuda-ipc's test copy, between real processes whose mapping is true, or is made wrong."""

import threading

import numpy as np
import pytest

from kvxfer import KVCache, TransferError
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.gpu.driver import call, on_device
from kvxfer.gpu.memory import MARKER_BYTES, DeviceMemory
from kvxfer.transport import cuda_ipc
from tests.endpoint.faults.support import SPEC, move, reopen
from tests.harness import pools
from tests.harness.endpoints import Cluster, Path

pytestmark = pytest.mark.gpu
BLOCKS = 32
PLACEMENT = dense_placement(SPEC, BLOCKS, True)
(POOL_BYTES,) = PLACEMENT.region_sizes
both_ways_to_share = pytest.mark.parametrize(
    "legacy", [False, True], ids=["by-descriptor", "legacy-ipc"]
)


def use_a_pool(end, legacy, transport, zeros):
    """Reopen on a pool of zeros, or of noise."""
    if legacy:
        with on_device(0):
            address = int(call("cuMemAlloc", 2 << 20))
        cache = KVCache(Memory(PLACEMENT, (address,), 0, None))
    else:
        cache = KVCache.allocate(SPEC, BLOCKS, "cuda")
    with pools.on_host(cache.memory, write=True) as host:
        (region,) = pools.regions_of(host)
        region[:] = 0 if zeros else np.random.default_rng(0).integers(0, 256, POOL_BYTES)
    reopen(end, cache, transport=transport)


def pool_bytes(end):
    return pools.snapshot(end.cache.memory).owner[0].tobytes()


def map_zeros_instead(end, sizes):
    """From now on, the mapping of a region of one of these sizes shows other memory."""
    real, zeros = cuda_ipc.map_export, DeviceMemory(0, POOL_BYTES)

    def map_export(gpu, description, wanted, *rest):
        addresses = real(gpu, description, wanted, *rest)
        return [zeros.address] if wanted[0] in sizes else addresses

    cuda_ipc.map_export = map_export


def keep_writing(end):
    """As a busy engine does, until the process ends."""
    memory, started = end.cache.memory, threading.Event()

    def write():
        with on_device(0):
            for number in range(1 << 24):
                call("cuMemsetD8", memory.addresses[0], number % 251, POOL_BYTES)
                call("cuStreamSynchronize", 0)
                started.set()

    threading.Thread(target=write, daemon=True).start()
    assert started.wait(30)


@pytest.fixture
def cluster():
    with Cluster(Path("auto", "cuda")) as cluster:
        yield cluster


def pair(cluster, legacy, transport="auto", zeros=False):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    sender.run(use_a_pool, legacy, transport, zeros)
    return sender, receiver


@both_ways_to_share
def test_a_true_mapping_passes_and_neither_pool_is_written(cluster, legacy):
    ends = sender, receiver = pair(cluster, legacy)
    before = [end.run(pool_bytes) for end in ends]
    peer = sender.api("connect", receiver.address)
    assert peer["transport"] == "cuda-ipc" and ("legacy" in peer["why"]) == legacy, peer
    assert [end.run(pool_bytes) for end in ends] == before
    move(sender, receiver, "a")


@both_ways_to_share
@pytest.mark.parametrize(
    ("zeros", "wrong"),
    [(False, [POOL_BYTES]), (True, [POOL_BYTES, MARKER_BYTES])],
    ids=["only-the-pool-is-wrong", "all-is-wrong-but-the-pool-is-new"],
)
def test_a_mapping_of_other_memory_gives_way_to_the_next_transport(cluster, legacy, zeros, wrong):
    sender, receiver = pair(cluster, legacy, zeros=zeros)
    receiver.run(map_zeros_instead, wrong)
    peer = sender.api("connect", receiver.address)
    assert peer["transport"] != "cuda-ipc" and "other bytes" in peer["why"], peer
    move(sender, receiver, "a")


def test_a_mapping_of_other_memory_fails_a_named_choice(cluster):
    sender, receiver = pair(cluster, False, "cuda-ipc")
    receiver.run(map_zeros_instead, [POOL_BYTES])
    with pytest.raises(TransferError, match="other bytes"):
        sender.api("connect", receiver.address)


def test_a_pool_that_is_being_written_passes(cluster):
    sender, receiver = pair(cluster, False)
    sender.run(keep_writing)
    peer = sender.api("connect", receiver.address)
    assert peer["transport"] == "cuda-ipc", peer
