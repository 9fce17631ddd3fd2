"""An engine's own torch tensors, checked by torch's indexing, on the CPU and on the GPU."""

import os

import pytest

import kvxfer
from tests.harness.endpoints import Cluster, Path

LAYERS, BLOCKS, HEADS, SIZE, DIM = 2, 96, 8, 16, 128
SRC, DST, TOKENS = [95, 3, 40], [7, 95, 0], 40
SPEC = kvxfer.CacheSpec(LAYERS, HEADS, DIM, SIZE, "bfloat16")
TINY = kvxfer.CacheSpec(1, 1, 1, 1, "uint8")


def make_tensors(device, style):
    """Return the allocation, and [2 * layers, blocks, tokens, heads, dim] views of it."""
    import torch

    shape = (2 * LAYERS + 1, BLOCKS, SIZE, HEADS, DIM)
    order = {"offset": (0, 1, 2, 3, 4), "transposed": (1, 0, 3, 4, 2)}[style]
    # 48 MiB before it, so that an expandable segment needs several allocations to reach it.
    whole = torch.full(
        (24 * 2**20 + 1 + torch.Size(shape).numel(),), -1, dtype=torch.bfloat16, device=device
    )
    skipped = 24 * 2**20 + (style == "transposed")
    views = whole[skipped : skipped + torch.Size(shape).numel()].view([shape[i] for i in order])
    return whole, views.permute([order.index(axis) for axis in range(5)])[1:]


def open_wrapped(end, kind, transport, device, style, allocator):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    import torch

    end.close()
    end.whole, end.views = make_tensors(device, style)
    if kind == "Sender":
        end.views.copy_(torch.randn(end.views.shape, generator=torch.manual_seed(1)))
    end.cache = kvxfer.KVCache.wrap(SPEC, k=list(end.views[:LAYERS]), v=list(end.views[LAYERS:]))
    end.end = getattr(kvxfer, kind)(end.cache, transport=transport, checksum=True)
    return end.end.address


def arrived_exactly(end, style):
    import torch

    whole, views = make_tensors("cpu", style)
    source = torch.randn(views.shape, generator=torch.manual_seed(1)).bfloat16()
    for token in range(TOKENS):
        views[:, DST[token // SIZE], token % SIZE] = source[:, SRC[token // SIZE], token % SIZE]
    return torch.equal(whole, end.whole.cpu())


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("transport", "devices", "styles", "allocator", "how"),
    [
        ("shm", ("cpu", "cpu"), ("transposed", "offset"), "", "shared ring"),
        ("tcp", ("cpu", "cpu"), ("offset", "transposed"), "", "stream"),
        on_gpu("cuda-ipc", ("cuda", "cuda"), ("offset", "transposed"), "", "legacy IPC"),
        on_gpu(
            "cuda-ipc",
            ("cuda", "cuda"),
            ("offset", "offset"),
            "expandable_segments:True",
            "by descriptor",
        ),
        on_gpu("tcp", ("cuda", "cpu"), ("transposed", "offset"), "", "staged"),
        on_gpu("auto", ("cpu", "cuda"), ("offset", "offset"), "", "shared ring"),
    ],
)
def test_strided_views_at_an_offset_move_in_place(transport, devices, styles, allocator, how):
    with Cluster(Path("tcp")) as cluster:
        sender, receiver = cluster.sender(TINY), cluster.receiver(TINY)
        sender.run(open_wrapped, "Sender", transport, devices[0], styles[0], allocator)
        address = receiver.run(
            open_wrapped, "Receiver", transport, devices[1], styles[1], allocator
        )
        receiver.expect("a", DST, TOKENS)
        sender.send("a", address, SRC, TOKENS)
        sender.ready("a")
        assert sender.outcome("a") == "ok", sender.on("a", "error")
        assert receiver.outcome("a") == "ok" and receiver.run(arrived_exactly, styles[1])
        assert how in sender.api("status")["peers"][0]["why"]


def write_by_torch(end):
    import torch

    assert end.cache.k[1].is_cuda and end.cache.k[1].dtype == torch.bfloat16
    end.cache.k[1][SRC[0]] = 3.0


def read_by_torch(end):
    return end.cache.k[1][DST[0]].float().mean().item()


@pytest.mark.gpu
def test_an_allocated_gpu_pool_is_its_tensors():
    with Cluster(Path("auto", "cuda")) as cluster:
        sender, receiver = cluster.sender(SPEC, BLOCKS), cluster.receiver(SPEC, BLOCKS)
        sender.run(write_by_torch)
        receiver.expect("a", DST, TOKENS)
        sender.send("a", receiver.address, SRC, TOKENS)
        sender.ready("a")
        assert receiver.outcome("a") == "ok" and receiver.on("a", "transport") == "cuda-ipc"
        assert receiver.run(read_by_torch) == 3.0
