"""A stand-in for vLLM's request."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from kvxfer.integrations.vllm.prompts import Prompts

describe = Prompts("path", ThreadPoolExecutor(1)).describe


def request(name="r", tokens=100, **params):
    return SimpleNamespace(
        request_id=name,
        kv_transfer_params={
            "transfer_id": f"xfer-{name}",
            "remote_bootstrap_addr": "http://127.0.0.1:8998",
            "remote_engine_id": "kvxfer-dp0",
            **params,
        },
        status=SimpleNamespace(name="WAITING"),
        prompt_token_ids=list(range(tokens)),
        num_prompt_tokens=tokens,
        num_computed_tokens=0,
        prompt_embeds=None,
        prompt_is_token_ids=None,
        lora_request=None,
        cache_salt=None,
        priority=0,
        mm_features=[],
        skip_reading_external_kv=False,
        abort_immediately=False,
    )
