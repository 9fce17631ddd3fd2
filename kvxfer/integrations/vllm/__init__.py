"""A KV connector for vLLM. Only `connector` and `engine` import vLLM itself."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "KvxferConnector":
        from kvxfer.integrations.vllm.connector import KvxferConnector

        return KvxferConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
