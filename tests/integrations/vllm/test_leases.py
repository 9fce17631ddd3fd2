"""In real engines, a request may queue at a healthy server for longer than `timeout`."""

from contextlib import closing

import pytest

from tests.vllm_rig.requests import Counts, alone, answer, ask, completion, halves, send, status
from tests.vllm_rig.servers import Engine, serving, tiny, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def engines():
    flags = ("--max-num-seqs", 1)
    with serving(*(Engine(tiny("dense"), "kv_both", *flags, timeout=4) for _ in "ab")) as both:
        yield both


@pytest.mark.parametrize("busy", ["prefill", "decode"])
def test_a_queued_request_outlasts_leases_that_began_after_its_own(engines, busy):
    prefill, decode = engines
    full, free = engines if busy == "prefill" else engines[::-1]
    expected, counts = alone(decode, body := completion(100)), Counts(decode)
    for_prefill, for_decode = halves(body, prefill)
    with full.stalled(), closing(send(full, completion(10))):
        wait_until(lambda: full.holds_blocks, "the only slot is taken")
        decoding, prefilling = send(decode, for_decode), send(prefill, for_prefill)
        wait_until(lambda: free.holds_blocks, "the other side waits")
        for _ in range(2):  # the control: a load that no prefill knows of does expire
            assert status(free, halves(completion(10), full)[1]) == 500
    assert answer(prefilling) and answer(decoding) == expected
    assert counts.loaded == 99


def test_a_cache_that_nobody_claims_expires(engines):
    prefill, _ = engines
    before = prefill.transfers(direction="sent", outcome="expired")
    ask(prefill, halves(completion(10), prefill)[0])
    wait_until(
        lambda: prefill.transfers(direction="sent", outcome="expired") > before, "it expires"
    )
    prefill.wait_until_empty()
