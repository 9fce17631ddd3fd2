"""Calls into the CUDA driver. No other Python opens it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kvxfer.errors import SetupError

_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9  # CUpointer_attribute
_DEVICE_MEMORY = 2  # CUmemorytype
_LIBRARY = "libcuda.so.1"


class NoSuchGpu(SetupError):
    """torch does not find the GPU that was named."""


def is_installed() -> bool:
    """Whether the driver loads. This does not start CUDA, so forking stays safe."""
    try:
        return bool(ctypes.CDLL(_LIBRARY))
    except OSError:
        return False


def gpu_at(address: int) -> int | None:
    """Return the GPU whose memory this is, or None. This does not start CUDA either."""
    try:
        cuda = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:  # a process that has not loaded the driver has no GPU memory
        return None
    kind, gpu = ctypes.c_uint(), ctypes.c_int()
    asked = (ctypes.c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)
    answers = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(gpu))
    # Unlike the call for one attribute, this needs no current context, and takes any address.
    failed = cuda.cuPointerGetAttributes(2, asked, answers, ctypes.c_uint64(address))
    return gpu.value if not failed and kind.value == _DEVICE_MEMORY else None


@cache
def entry_point(name: str) -> int:
    """Return the address of a driver function, for native code to call."""
    return ctypes.cast(ctypes.CDLL(_LIBRARY)[name], ctypes.c_void_p).value or 0


@cache
def driver() -> Any:
    """Return the initialised `cuda.bindings.driver`, or raise SetupError if there is no GPU."""
    try:
        from cuda.bindings import driver as cu

        (status,) = cu.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        why = str(error).partition("\n")[0]
        raise SetupError(f"CUDA is not available, as its driver did not load: {why}") from None
    if status:
        raise SetupError(f"CUDA is not available: cuInit failed with {status.name}")
    return cu


def call(name: str, *args: Any) -> Any:
    """Call a driver function, and return what it gives beside its status, or raise SetupError."""
    status, *results = getattr(driver(), name)(*args)
    if status:
        raise SetupError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def attribute(gpu: int, name: str) -> int:
    """Return a device's attribute, named without `CU_DEVICE_ATTRIBUTE_`."""
    which = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, gpu))


def architecture(gpu: int) -> int:
    """Return a device's compute capability as one number: 90 for an H100."""
    major, minor = (attribute(gpu, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


@cache
def context(gpu: int) -> Any:
    """Return the device's primary context, the one that torch uses too."""
    if not 0 <= gpu < (count := call("cuDeviceGetCount")):
        raise SetupError(f"there is no cuda:{gpu}; this process sees {count} CUDA devices")
    return call("cuDevicePrimaryCtxRetain", gpu)


@contextmanager
def on_device(gpu: int) -> Iterator[None]:
    """Make the device current, and keep this thread from breaking another's graph capture."""
    call("cuCtxPushCurrent", context(gpu))
    relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        driver().cuThreadExchangeStreamCaptureMode(before)
        driver().cuCtxPopCurrent()
