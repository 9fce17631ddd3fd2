"""A stand-in for vLLM's request."""

from types import SimpleNamespace


def request(name="r", tokens=100, **params):
    return SimpleNamespace(
        request_id=name,
        kv_transfer_params={
            "transfer_id": f"xfer-{name}",
            "remote_bootstrap_addr": "http://127.0.0.1:8998",
            "remote_engine_id": "kvxfer-dp0",
            **params,
        },
        prompt_token_ids=list(range(tokens)),
        num_prompt_tokens=tokens,
        num_computed_tokens=0,
        prompt_embeds=None,
        lora_request=None,
        cache_salt=None,
        mm_features=[],
        skip_reading_external_kv=False,
    )
