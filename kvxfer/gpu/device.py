"""A GPU, made ready for the native threads."""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from kvxfer.gpu.driver import architecture, attribute, call, context, on_device
from kvxfer.gpu.nvrtc import compile_cubin
from kvxfer.native import _core

COPY_KERNELS = Path(__file__).parents[1] / "native" / "move.cu"
_KERNELS = b"move", b"narrow", b"checksum"
_ORDERED_FOR_OWNER = 100  # CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER


@cache
def _kernels(gpu: int) -> list[int]:
    cubin = compile_cubin(COPY_KERNELS, architecture(gpu))
    with on_device(gpu):
        module = call("cuModuleLoadData", cubin)
        return [int(call("cuModuleGetFunction", module, name)) for name in _KERNELS]


def needs_flush(gpu: int) -> bool:
    """Whether a kernel may miss what a NIC has written, unless that is flushed."""
    return attribute(gpu, "GPU_DIRECT_RDMA_WRITES_ORDERING") < _ORDERED_FOR_OWNER


def can_flush(gpu: int) -> bool:
    return bool(attribute(gpu, "GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS") & 1)


def open_device(gpu: int) -> _core.Device:
    """Compile and load the copy kernels, so that no transfer has to."""
    move, narrow, checksum = _kernels(gpu)
    # Where a flush is needed and cannot be made, no NIC is let into the pool.
    flushes = needs_flush(gpu) and can_flush(gpu)
    return _core.Device(int(context(gpu)), move, narrow, checksum, flushes)


def stream_getter(gpu: int | None) -> Callable[[], int]:
    """Return a fast way to ask for the calling thread's current stream."""
    if gpu is None:
        return int

    def current() -> int:
        # Work that torch did not queue is taken to be on the default stream.
        torch = sys.modules.get("torch")
        return torch._C._cuda_getCurrentRawStream(gpu) if torch else 0  # noqa: SLF001

    raw = getattr(getattr(sys.modules.get("torch"), "_C", None), "_cuda_getCurrentRawStream", None)
    return partial(raw, gpu) if raw else current
