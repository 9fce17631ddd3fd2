"""The kernels that ours are compared with, where they are installed."""

import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import torch

from kvxfer.bench.kernels.case import Settings


def flashinfer(settings: Settings) -> Any:
    """The package, or None."""
    return importlib.import_module("flashinfer") if _usable("flashinfer", settings) else None


def sglang(settings: Settings, module: str) -> Any:
    """A module of `sglang.kernels.ops`, or None."""
    if not _usable("sglang", settings):
        return None
    _skip_sglang_server()
    return importlib.import_module(f"sglang.kernels.ops.{module}")


def has_cudnn(settings: Settings) -> bool:
    """Whether torch's cuDNN has attention for these settings."""
    if settings.device.type != "cuda" or settings.dtype == torch.float32:
        return False
    hopper = torch.cuda.get_device_capability(settings.device) == (9, 0)
    return settings.head_dim % 8 == 0 and settings.head_dim <= (256 if hopper else 128)


def _usable(package: str, settings: Settings) -> bool:
    if settings.device.type != "cuda" or settings.dtype == torch.float32:
        return False
    return package in sys.modules or importlib.util.find_spec(package) is not None


@functools.cache
def _skip_sglang_server() -> None:
    """Let SGLang's kernels load without its server, and so without the server's dependencies.

    This also leaves out its custom-op wrapper, which makes its eager calls cheaper.
    """
    if "sglang" in sys.modules:
        return
    spec = importlib.util.find_spec("sglang")
    assert spec is not None and spec.submodule_search_locations
    root = Path(spec.submodule_search_locations[0]).parent
    cuda_version = tuple(map(int, str(torch.version.cuda).split(".")))
    modules: dict[str, dict[str, object]] = {
        "sglang": {},
        "sglang.kernels": {},
        "sglang.kernels.ops": {},
        "sglang.kernels.ops.attention": {},
        "sglang.kernels.ops.kvcache": {},
        "sglang.srt": {},
        "sglang.srt.utils": {},
        "sglang.srt.utils.custom_op": {"register_custom_op": lambda **_: lambda call: call},
        "sglang.srt.utils.device": {
            "is_cuda": lambda: True,
            "get_cuda_version": lambda: cuda_version,
        },
    }
    for name, contents in modules.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(contents, __path__=[str(root.joinpath(*name.split(".")))])
