"""What a kernel benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

OURS = "kvxfer"

Step = Callable[[int], Any]
"""One call of a kernel, on the buffers of the given layer."""


@dataclass(frozen=True)
class Settings:
    """`None` leaves each kernel its own default."""

    device: torch.device
    quick: bool = False
    seqlen: int = 5000
    batch_size: int = 8
    page_len: int | None = None
    dtype: torch.dtype | None = None
    head_dim: int = 128

    @property
    def layers(self) -> int:
        """Calls go through this many sets of buffers in turn, as they do in a model."""
        return 2 if self.device.type == "cpu" else 8

    def random(self, count: int, *shape: int, default: torch.dtype) -> list[Tensor]:
        dtype = self.dtype or default
        return [torch.randn(shape, dtype=dtype, device=self.device) for _ in range(count)]

    def int32(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def indptr(self, lengths: list[int]) -> Tensor:
        return self.int32([0, *lengths]).cumsum(0, dtype=torch.int32)


@dataclass(frozen=True)
class Case:
    kernel: str
    shape: str
    bytes: int  # the least that one call must read and write
    layers: int
    contenders: dict[str, Step]
    is_right: Callable[[Step], bool]  # runs a step, and compares its result with plain torch's
    show_total: bool = False  # the time of all layers too
    show_host: bool = False  # what an eager call costs the host too
    best_of: str = ""  # also show the fastest of the contenders whose names begin so


def label(lengths: list[int]) -> str:
    """[9, 1, 1] as "9+1x2"."""
    runs = [(n, lengths.count(n)) for n in dict.fromkeys(lengths)]
    return "+".join(f"{n}x{count}" if count > 1 else str(n) for n, count in runs)


def close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = max(4 * torch.finfo(actual.dtype).eps, 1e-4)
    return torch.allclose(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)
