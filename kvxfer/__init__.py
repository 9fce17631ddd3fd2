"""kvxfer moves an LLM's KV cache from prefill workers to decode workers.

The names in `__all__`, and those of `kvxfer.kernels`, are the public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvxfer.cache import KVCache
    from kvxfer.errors import SetupError, TransferError
    from kvxfer.network import Network
    from kvxfer.receiver import Receiver
    from kvxfer.sender import Sender
    from kvxfer.service.client import Client, attach
    from kvxfer.spec import CacheGroup, CacheSpec
    from kvxfer.transfer import Offer, Transfer

__all__ = [
    "CacheGroup",
    "CacheSpec",
    "Client",
    "KVCache",
    "Network",
    "Offer",
    "Receiver",
    "Sender",
    "SetupError",
    "Transfer",
    "TransferError",
    "attach",
]

# Imported at first use, so that `kvxfer --help` loads neither numpy nor ZMQ.
_MODULES = {
    "CacheGroup": "spec",
    "CacheSpec": "spec",
    "Client": "service.client",
    "KVCache": "cache",
    "Network": "network",
    "Offer": "transfer",
    "Receiver": "receiver",
    "Sender": "sender",
    "SetupError": "errors",
    "Transfer": "transfer",
    "TransferError": "errors",
    "attach": "service.client",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "kernels":
            return importlib.import_module("kvxfer.kernels")
        if name not in _MODULES:
            raise AttributeError(f"module 'kvxfer' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"kvxfer.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
