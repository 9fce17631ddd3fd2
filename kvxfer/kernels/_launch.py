"""Load the CUDA kernels and launch them on torch's current stream."""

import ctypes
import functools
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvxfer.gpu.driver import attribute, call, context, driver, entry_point, on_device
from kvxfer.gpu.nvrtc import compile_cubin
from kvxfer.kernels._launcher import Launch
from kvxfer.kernels._operator import Run

SOURCES = Path(__file__).parent / "csrc"
C_TYPES = {
    torch.int32: "int",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e5m2: "E5M2",
}


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int
    shared_bytes: int  # the most that one thread block may have


class _Kernel(NamedTuple):
    function: int
    counter: Any  # the address of its module's `out_of_range`


_lock = threading.Lock()
_kernels: dict[tuple[int, str, tuple[tuple[str, object], ...]], _Kernel] = {}


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise ValueError(f"{device} is a {properties.name}; kernels need compute capability 8.0")
    arch = 10 * properties.major + properties.minor
    shared_bytes = attribute(device.index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return Gpu(arch, properties.multi_processor_count, shared_bytes)


def index_types(**tensors: Tensor) -> dict[str, object]:
    """The defines that give each index tensor's C type."""
    return {f"{name.upper()}_T": C_TYPES[tensor.dtype] for name, tensor in tensors.items()}


def vector_length(alignment: int, *views: Tensor) -> int:
    """The most elements, up to 16 bytes, that one access along each view's last axis can take."""
    length = 16
    for view in views:
        if view.stride(-1) != 1:
            return 1
        strides = (s for n, s in zip(view.shape[:-1], view.stride()[:-1], strict=True) if n > 1)
        length = math.gcd(length, max(1, alignment // view.itemsize), view.shape[-1], *strides)
    return length


def prepare(
    device: torch.device,
    name: str,
    defines: Mapping[str, object],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    addresses: Sequence[tuple[int, int]],
    constants: Sequence[int],
    maps: Sequence[tuple[int, Sequence[int]]] = (),
) -> Run:
    """Return the `Run` of the kernel `name`, from the file of that name.

    The kernel takes one struct of 8-byte fields: `addresses`, each given as a tensor's place in the
    call and a byte offset; then the call's floats; then `constants`. After the struct come `maps`,
    each a `tensor_map` with the place in `addresses` of its tensor.
    """
    function = _load(device, name, defines, shared_bytes).function
    primary, early_start = int(context(device.index)), describe(device).arch >= 90
    geometry, arguments = (blocks, threads, shared_bytes), (addresses, constants, maps)
    return Launch(entry_point, primary, function, *geometry, early_start, *arguments).run


def tensor_map(pool: Tensor, sizes: list[int], strides: list[int], box: list[int]) -> list[int]:
    """Describe a 16-bit tensor to Hopper's TMA, which is to swizzle what it copies.

    The contiguous axis comes first, and `strides` are those of the others, in elements.
    """
    cu = driver()
    with on_device(pool.device.index):
        encoded = call(
            "cuTensorMapEncodeTiled",
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            pool.data_ptr(),
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(stride * pool.itemsize) for stride in strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(1) for _ in sizes],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return list((ctypes.c_uint64 * 16).from_address(encoded.getPtr()))


def in_order(tensors: int) -> list[tuple[int, int]]:
    """The `addresses` of a kernel that takes its call's tensors as they are."""
    return [(i, 0) for i in range(tensors)]


def read_counters(device: torch.device, reset: bool) -> int:
    """Sum the `out_of_range` counters of all kernels loaded on `device`."""
    index = torch.cuda.current_device() if device.index is None else device.index
    torch.cuda.synchronize(index)
    total, count = 0, ctypes.c_uint64()
    with _lock, on_device(index):
        for (loaded_on, *_), kernel in _kernels.items():
            if loaded_on == index:
                call("cuMemcpyDtoH", ctypes.addressof(count), kernel.counter, 8)
                total += count.value
                if reset and count.value:
                    call("cuMemsetD8", kernel.counter, 0, 8)
        call("cuCtxSynchronize")
    return total


def _load(
    device: torch.device, name: str, defines: Mapping[str, object], shared_bytes: int
) -> _Kernel:
    key = device.index, name, tuple(defines.items())
    with _lock:
        if key not in _kernels:
            cubin = compile_cubin(SOURCES / f"{name}.cu", describe(device).arch, defines)
            with on_device(device.index):
                module = call("cuModuleLoadData", cubin)
                function = call("cuModuleGetFunction", module, name.encode())
                counter, _ = call("cuModuleGetGlobal", module, b"out_of_range")
                attributes = driver().CUfunction_attribute
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, limit, shared_bytes)
            _kernels[key] = _Kernel(int(function), counter)
        return _kernels[key]
