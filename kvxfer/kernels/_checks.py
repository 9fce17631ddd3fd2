"""Argument checks. Each raises a `ValueError` that names the argument."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")


def same_device(tensors: dict[str, Tensor]) -> None:
    for name, value in tensors.items():
        tensor(name, value)
    first = next(iter(tensors))
    device = tensors[first].device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{first} must be on a CPU or CUDA device, not {device}")
    for name, value in tensors.items():
        if value.device != device:
            raise ValueError(f"{name} is on {value.device}, but {first} is on {device}")


def shape(name: str, tensor: Tensor, *axes: int | str) -> None:
    """A number is the size that an axis must have; a word names an axis of any size."""
    if tensor.ndim != len(axes) or any(
        not isinstance(axis, str) and size != axis
        for size, axis in zip(tensor.shape, axes, strict=True)
    ):
        wanted = ", ".join(map(str, axes))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")


def dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise ValueError(f"{name} must have dtype {wanted}, not {tensor.dtype}")


def same_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}, but {other_name} has {other.dtype}")


def index(name: str, tensor: Tensor, *axes: int | str) -> None:
    dtype(name, tensor, (torch.int32, torch.int64))
    shape(name, tensor, *axes)


def indptr(name: str, tensor: Tensor) -> int:
    """Return the number of requests."""
    index(name, tensor, "requests + 1")
    if len(tensor) == 0:
        raise ValueError(f"{name} must have one entry more than there are requests, but is empty")
    return len(tensor) - 1


def positive(name: str, what: str, *sizes: int) -> None:
    if min(sizes) < 1:
        raise ValueError(f"{name} must have {what} of at least 1")


def writable(name: str, tensor: Tensor) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and stride == 0 for size, stride in steps):
        raise ValueError(f"{name} is written to, so it cannot be an expanded view")


def one_of(name: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")


def scale(name: str, value: float | None, default: float = 1.0) -> float:
    if value is None:
        return default
    is_number = isinstance(value, (float, int)) or hasattr(value, "__float__")
    if not is_number or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive and finite number, not {value!r}")
    return float(value)


def scaled_cache(k_cache: Tensor) -> None:
    if k_cache.dtype not in FP8:
        raise ValueError(f"k_scale and v_scale are for fp8 caches, but k_cache is {k_cache.dtype}")
