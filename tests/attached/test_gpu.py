"""A program's streams order what a daemon, in another process, does to the pool."""

import gc
import subprocess
import sys

import pytest

from tests.attached.holding import gil_held, spin_until
from tests.attached.services import BLOCKS, LAYERS, move, new_id
from tests.daemon.processes import report, until

pytestmark = pytest.mark.gpu
DELAY = 1_000_000_000  # cycles: half a second or so


def fill(cache, blocks, value):
    """Only queues kernels: an index tensor would wait for the stream."""
    for tensor in (*cache.k, *cache.v):
        for block in blocks:
            tensor[block].fill_(value)


def holds(cache, blocks, value):
    return all(bool((tensor[blocks] == value).all()) for tensor in (*cache.k, *cache.v))


@pytest.fixture
def torch():
    import torch

    gc.collect()  # unmapping an earlier test's pool waits for the device
    return torch


def test_a_cache_moves_between_two_daemons_gpu_pools(gpu_pair):
    prefill, decode = gpu_pair.attach_both()
    assert prefill.cache.k[0].is_cuda and decode.cache.v[0].is_cuda
    assert move(prefill, decode, 21)[0].transport == "cuda-ipc"


def test_ready_waits_for_the_programs_stream(gpu_pair, torch):
    prefill, decode = gpu_pair.attach_both()
    prefill.connect(decode.address)
    id, source, target = new_id(), prefill.allocate(2), decode.allocate(2)
    fill(prefill.cache, source, 0)
    fill(decode.cache, target, -1)
    torch.cuda.synchronize()
    received, sent = decode.expect(id, target, 16), prefill.send(id, decode.address, source, 16)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        fill(prefill.cache, source, 90)
        for layer in range(LAYERS):
            sent.ready(layer)
    assert not stream.query(), "ready must not wait"
    received.wait(30)
    assert holds(decode.cache, target, 90)


def test_expect_waits_for_the_programs_stream(gpu_pair, torch):
    prefill, decode = gpu_pair.attach_both()
    prefill.connect(decode.address)
    id, source, target = new_id(), prefill.allocate(2), decode.allocate(2)
    fill(prefill.cache, source, 119)
    fill(decode.cache, target, -1)
    torch.cuda.synchronize()
    sent = prefill.send(id, decode.address, source, 16)
    for layer in range(LAYERS):
        sent.ready(layer)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        fill(decode.cache, target, 0)
        received = decode.expect(id, target, 16)
    assert not stream.query(), "expect must not wait"
    received.wait(30)
    torch.cuda.synchronize()
    assert holds(decode.cache, target, 119)


def test_a_busy_stream_lets_a_transfer_go_on_while_the_program_keeps_the_gil(gpu_pair, torch):
    prefill, decode = gpu_pair.attach_both()
    prefill.connect(decode.address)
    id, source, target = new_id(), prefill.allocate(2), decode.allocate(2)
    fill(prefill.cache, source, 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(4 * DELAY)
        fill(prefill.cache, source, 77)
        fill(decode.cache, target, 0)
        with gil_held() as others_ran:
            received = decode.expect(id, target, 16)
            sent = prefill.send(id, decode.address, source, 16)
            for layer in range(LAYERS):
                sent.ready(layer)
            busy = not stream.query()
            others_ran()  # torch may have let them
            spin_until(lambda: received.done and sent.done)
            assert busy and not others_ran()
    assert not (sent.error or received.error) and holds(decode.cache, target, 77)


@pytest.mark.parametrize("way", ["free", "close", "free and allocate"])
def test_blocks_change_hands_only_after_the_work_that_is_queued(gpu_pair, torch, way):
    first = gpu_pair.attach("decode")
    second = first if way == "free and allocate" else gpu_pair.attach("decode")
    blocks = first.allocate(BLOCKS)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        first.close() if way == "close" else first.free(blocks)
    assert stream.query() == (way == "close")
    second.allocate(BLOCKS, timeout=0 if second is first else 30)
    assert stream.query()


SCRIBBLER = """
import sys, torch, kvxfer
client = kvxfer.attach(sys.argv[1])
client.allocate(client.cache.num_blocks)
client.cache.k[0].fill_(1)
for _ in range(200):
    torch.cuda._sleep(20_000_000)
    client.cache.k[0].fill_(1)
print("queued", flush=True)
sys.stdin.read()
"""


def test_a_killed_programs_kernels_never_reach_the_next_owner(gpu_pair, torch):
    heir = gpu_pair.attach("decode")
    heir.cache.k[0].fill_(0)
    torch.cuda.synchronize()
    command = [sys.executable, "-c", SCRIBBLER, gpu_pair.folder / "decode"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim:
        assert victim.stdout.readline() == b"queued\n"
        until(lambda: bool((heir.cache.k[0] == 1).all()))
        victim.kill()
        heir.allocate(BLOCKS, timeout=60)
        heir.cache.k[0].fill_(2)
    torch.cuda._sleep(DELAY)
    assert (heir.cache.k[0] == 2).all()


def test_the_benchmark_runs_on_a_gpu():
    line = "--transport cuda-ipc --device cuda --blocks-per-transfer 2 --benchmark-iters 2"
    result = report(line, command=[sys.executable, "-m", "kvxfer.bench.attached"])
    assert set(result["attached"]["ready_us"]) == {"idle", "busy"}
