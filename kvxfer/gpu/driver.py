"""Calls into the CUDA driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kvxfer.errors import SetupError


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
