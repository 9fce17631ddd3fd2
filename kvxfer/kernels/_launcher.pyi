from collections.abc import Sequence

from torch import Tensor

def use_tensor_type(tensor_type: type[Tensor], /) -> None:
    """Call once, before the rest."""

def signature(tensors: tuple[Tensor, ...], data_from: int, /) -> bytes | None:
    """Encode shapes, strides, dtypes, devices, and the alignment of `tensors[data_from:]`.

    None if one is no dense tensor of up to five axes.
    """

class Launch:
    def __init__(
        self,
        driver: Sequence[int],  # cuLaunchKernelEx, and cuCtxGetCurrent, PushCurrent and PopCurrent
        context: int,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        early_start: bool,
        addresses: Sequence[tuple[int, int]],  # which tensor, and how many bytes into it
        constants: Sequence[int],
        /,
    ) -> None: ...
    def run(self, tensors: tuple[Tensor, ...], floats: tuple[float, ...], /) -> None:
        """Launch on torch's current stream, with one struct: addresses, floats, constants."""
