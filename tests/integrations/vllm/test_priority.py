"""Real engines that schedule by priority still move each cache, whatever a client's number."""

import pytest

from tests.vllm_rig.requests import Counts, alone, answer, completion, together
from tests.vllm_rig.servers import Engine, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_the_least_and_the_most_urgent_request_get_their_caches():
    flags = ("--scheduling-policy", "priority")
    with serving(*(Engine(tiny("dense"), "kv_both", *flags) for _ in "ab")) as (prefill, decode):
        for priority in -(2**31), 2**31 - 1:  # the range of vLLM's HTTP API
            body = completion(100, priority=priority)
            expected, counts = alone(decode, body), Counts(decode)
            assert answer(together(prefill, decode, body)) == expected
            assert counts.loaded == 99
