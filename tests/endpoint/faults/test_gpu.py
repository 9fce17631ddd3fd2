"""What only a GPU can show: stream order, and a sender that dies under the receiver's kernel."""

import threading

import pytest

from kvxfer import CacheSpec, KVCache, TransferError
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.gpu.driver import call, on_device
from tests.endpoint.faults.support import DST, NEVER, SPEC, SRC, move, on, outcomes, reopen
from tests.harness.endpoints import until

DELAY_CYCLES = 600_000_000  # a third of a second or so
WHOLE_BLOCKS = len(SRC) * SPEC.block_size


def fill_with(end, blocks, value):
    """Only queues kernels: an index tensor would wait for the stream."""
    for tensor in (*end.cache.k, *end.cache.v):
        for block in blocks:
            tensor[block].fill_(value)


def fill_now(end, blocks, value):
    import torch

    torch.cuda._sleep(1)  # a kernel's first launch loads it, which may wait for every stream
    fill_with(end, blocks, value)
    torch.cuda.synchronize()


def behind_a_slow_fill(end, blocks, value, method, *args):
    """Call the end on a busy side stream, and return whether the stream was still busy after."""
    import torch

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        fill_with(end, blocks, value)
        getattr(end, method)(*args)
    return not stream.query()


def values_in(end, blocks):
    import torch

    torch.cuda.synchronize()
    return torch.stack([t[blocks] for t in (*end.cache.k, *end.cache.v)]).unique().tolist()


@on("cuda-ipc", "tcp-gpu")
def test_ready_and_expect_keep_the_order_of_the_callers_stream(pair):
    sender, receiver = pair
    sender.run(fill_now, SRC, 0)
    receiver.run(fill_now, DST, 1)
    receiver.expect("a", DST, WHOLE_BLOCKS)
    sender.send("a", receiver.address, SRC, WHOLE_BLOCKS)
    assert sender.run(behind_a_slow_fill, SRC, 0x5A, "ready", "a"), "ready must not wait"
    assert outcomes("a", sender, receiver) == ("ok", "ok")
    assert receiver.run(values_in, DST) == [0x5A]

    sender.run(fill_now, SRC, 0x77)
    sender.send("b", receiver.address, SRC, WHOLE_BLOCKS)
    sender.ready("b")
    until(lambda: receiver.api("offers"))
    busy = receiver.run(behind_a_slow_fill, DST, 0, "expect", "b", DST, WHOLE_BLOCKS)
    assert busy, "expect must not wait"
    assert outcomes("b", sender, receiver) == ("ok", "ok")
    assert receiver.run(values_in, DST) == [0x77]


LARGE = CacheSpec(4, 8, 128, 64, "uint8")
BLOCKS = 512
POOL_BYTES = 256 << 20
EVERYTHING = range(BLOCKS), BLOCKS * LARGE.block_size


def use_a_large_pool(end, legacy):
    """From cuMemAlloc, as an engine's own tensors are, or from `allocate`."""
    if not legacy:
        return reopen(end, KVCache.allocate(LARGE, BLOCKS, "cuda"), transport="cuda-ipc")
    with on_device(0):
        address = int(call("cuMemAlloc", POOL_BYTES))
    memory = Memory(dense_placement(LARGE, BLOCKS, True), (address,), 0, None)
    return reopen(end, KVCache(memory), transport="cuda-ipc")


def keep_moving(end, name, to=None):
    """Move the whole pool again and again, until a transfer fails."""

    def loop():
        for number in range(1_000_000):
            id = f"{name}-{number}"
            if to:
                transfer = end.end.send(id, to, *EVERYTHING)
                for layer in LARGE.held_layers:
                    transfer.ready(layer)
            else:
                transfer = end.end.expect(id, *EVERYTHING, timeout=3)
            try:
                transfer.wait()
            except TransferError:
                return

    end.loop = threading.Thread(target=loop, daemon=True)
    end.loop.start()


def has_stopped(end):
    return not end.loop.is_alive()


def free_bytes(end):
    with on_device(0):
        call("cuCtxSynchronize")  # raises if a kernel has faulted
        return int(call("cuMemGetInfo")[0])


@on("cuda-ipc")
@pytest.mark.parametrize("legacy", [False, True], ids=["by-descriptor", "legacy-ipc"])
def test_a_sender_killed_in_mid_copy_leaves_the_context_healthy_and_its_pool_freed(cluster, legacy):
    receiver = cluster.receiver(LARGE, BLOCKS)
    baseline = receiver.run(free_bytes)

    def start_sender():
        sender = cluster.sender(LARGE, 1)
        sender.run(use_a_large_pool, legacy)
        why = sender.api("connect", receiver.address)["why"]
        assert ("legacy" in why) == legacy
        return sender

    def freed():
        return receiver.run(free_bytes) > baseline - POOL_BYTES // 2

    sender = start_sender()
    assert not freed()
    receiver.run(keep_moving, "a")
    sender.run(keep_moving, "a", receiver.address)
    until(lambda: receiver.metric("kvxfer_transfers_total", outcome="ok") > 50)
    sender.kill()
    until(lambda: receiver.run(has_stopped))
    until(freed)

    # A receiver that wakes to find the layers announced reads from a process that is gone.
    sender = start_sender()
    move(sender, receiver, "b", seed=1)
    sender.fill(SRC, WHOLE_BLOCKS, 2)
    receiver.expect("c", *EVERYTHING, timeout=NEVER)
    sender.send("c", receiver.address, *EVERYTHING, timeout=NEVER)
    until(lambda: [t["state"] for t in receiver.api("status")["transfers"]] == ["moving"])
    receiver.freeze()
    sender.ready("c")
    sender.kill()
    receiver.thaw()
    outcome = receiver.outcome("c")
    assert outcome == "peer_lost" or (outcome == "ok" and receiver.holds(SRC, WHOLE_BLOCKS, 2))
    until(freed)
    assert receiver.api("healthy")
