"""The calls are the maps that released daemons send and expect."""

import msgspec
import pytest

from kvxfer.workload.messages import Check, Gather, Generate, Prompt, Reserve


@pytest.mark.parametrize(
    ("kind", "op", "fields"),
    [
        (Reserve, "reserve", {"ids": ["a"], "num_tokens": 8, "pattern": "scattered"}),
        (Check, "check", {"seconds": None}),
        (Prompt, "prompt", {"id": "a", "tokens": [1], "max_new_tokens": 2, "pattern": "first"}),
        (Generate, "generate", {"first_token": 1, "digest": "ab", "seconds": 0.5}),
        (Gather, "gather", {"value": None, "job": "", "number": 0, "size": 2}),
    ],
)
def test_a_call_is_the_released_map(kind, op, fields):
    released, request = {"op": op, "timeout": 3} | fields, kind(timeout=3, **fields)
    assert msgspec.to_builtins(request) == released
    assert msgspec.convert(released, kind) == request
