"""A KV connector for vLLM. Its decisions and its workers can be imported without vLLM."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "KvxferConnector":
        from kvxfer.integrations.vllm.connector import KvxferConnector

        return KvxferConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
