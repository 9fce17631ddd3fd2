"""kvxfer moves an LLM's KV cache from prefill workers to decode workers.

The names in `__all__`, and those of `kvxfer.kernels`, are the public API. docs/api.md is its
reference.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvxfer.api.client import Client, attach
    from kvxfer.api.duplex import Duplex
    from kvxfer.api.receiver import Receiver
    from kvxfer.api.sender import Sender
    from kvxfer.cache.kvcache import KVCache
    from kvxfer.cache.spec import CacheGroup, CacheSpec, StatePart, StaticScales
    from kvxfer.endpoint.transfer import Offer, Transfer
    from kvxfer.errors import SetupError, TransferError
    from kvxfer.prefixes.ask import Ask
    from kvxfer.prefixes.fetch import Fetch
    from kvxfer.prefixes.names import PrefixNames
    from kvxfer.prefixes.sharing import PrefixSharing
    from kvxfer.settings import Network

__all__ = [
    "Ask",
    "CacheGroup",
    "CacheSpec",
    "Client",
    "Duplex",
    "Fetch",
    "KVCache",
    "Network",
    "Offer",
    "PrefixNames",
    "PrefixSharing",
    "Receiver",
    "Sender",
    "SetupError",
    "StatePart",
    "StaticScales",
    "Transfer",
    "TransferError",
    "attach",
]

__version__: str
"""The installed package's version, or `"unknown"` in a checkout that is not installed."""

# Imported at first use, so that `kvxfer --help` loads neither numpy nor ZMQ.
_MODULES = {
    "Ask": "prefixes.ask",
    "CacheGroup": "cache.spec",
    "CacheSpec": "cache.spec",
    "Client": "api.client",
    "Duplex": "api.duplex",
    "Fetch": "prefixes.fetch",
    "KVCache": "cache.kvcache",
    "Network": "settings",
    "Offer": "endpoint.transfer",
    "PrefixNames": "prefixes.names",
    "PrefixSharing": "prefixes.sharing",
    "Receiver": "api.receiver",
    "Sender": "api.sender",
    "SetupError": "errors",
    "StatePart": "cache.spec",
    "StaticScales": "cache.spec",
    "Transfer": "endpoint.transfer",
    "TransferError": "errors",
    "__version__": "util.version",
    "attach": "api.client",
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
        return sorted({*globals(), *_MODULES})
