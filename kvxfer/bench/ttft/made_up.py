"""A vLLM worker with made-up weights, so that several large models fit on one GPU."""

# vLLM is no dependency, so to mypy its classes are Any.
# mypy: allow-subclassing-any

import weakref
import zlib
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.utils.extensible_tensor import ExtensibleTensor
from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    """vLLM's own, for `--load-format dummy`. It computes and caches as it would a real model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _count_only_own_memory()
        if self.load_config.load_format == "dummy":
            DummyModelLoader.load_weights = _fill_weights
            _share_matrices()


def _fill_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
    """vLLM's dummy weights are so small that the tokens would hardly depend on the cache."""
    filled = set()
    for name, weight in model.named_parameters():
        if weight.data_ptr() in filled:
            continue
        filled.add(weight.data_ptr())
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if weight.dim() == 1:  # a norm: its signs keep layers with shared matrices different
            weight.data.normal_(generator=generator).sign_()
        elif "embed" in name:
            weight.data.normal_(generator=generator)
        else:
            gain = 1.4 if "qkv" in name else 1.0
            weight.data.normal_(std=gain * weight.shape[-1] ** -0.5, generator=generator)


def _share_matrices() -> None:
    """Store one matrix of each shape. The arithmetic and the memory traffic stay as they were."""
    create = UnquantizedLinearMethod.create_weights
    matrices: dict[torch.Size, torch.Tensor] = {}

    def create_shared(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        create(method, layer, *args, **kwargs)
        layer.weight.data = matrices.setdefault(layer.weight.shape, layer.weight.data)

    UnquantizedLinearMethod.create_weights = create_shared


def _count_only_own_memory() -> None:
    """vLLM sizes its cache from the GPU's free memory, which engines starting together disturb."""
    real, create = torch.accelerator.get_memory_info, ExtensibleTensor.__init__
    mapped: weakref.WeakSet[Any] = weakref.WeakSet()

    def create_counted(tensor: Any, *args: Any, **kwargs: Any) -> None:
        create(tensor, *args, **kwargs)
        mapped.add(tensor)

    def memory_info(device: Any = None, /) -> tuple[int, int]:
        total = real(device)[1]
        used = torch.accelerator.memory_reserved(device) + sum(t.physical_bytes for t in mapped)
        return total - used, total

    ExtensibleTensor.__init__ = create_counted
    torch.accelerator.get_memory_info = memory_info
