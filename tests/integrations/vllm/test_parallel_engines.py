"""Real engines of different shapes, with a tiny random model that has a sliding window."""

import pytest

from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask_all,
    close_to,
    completion,
    together,
    uncached,
)
from tests.vllm_rig.servers import Engine, Router, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_windows_arrive_from_data_parallel_ranks_at_tensor_parallel_ranks():
    data_parallel = ("--data-parallel-size", 2, "--api-server-count", 1)
    prefill = Engine(tiny("window"), "kv_producer", *data_parallel)
    decode = Engine(tiny("window"), "kv_consumer", "-tp", 2)
    # At 159 tokens, the window that decode needs starts with the last token of a block.
    bodies = [completion(length) for length in (2, 128, 158, 159, 160, 161, 300, 301)]
    with serving(prefill, decode):
        expected = close_to(ask_all(decode, list(map(uncached, bodies))))
        counts = Counts(decode)
        for mooncake in (False, True):  # the second has prefix hits
            flags = ("--intra-node-data-parallel-size", 2, "--policy", "round_robin")
            with Router([prefill], decode, *flags, mooncake=mooncake) as router:
                assert ask_all(router.wait(), bodies[:2]) + ask_all(router, bodies[2:]) == expected
        assert counts.computed == 16
        prefill.wait_until_empty()
        for rank in "01":
            assert prefill.metric("kvxfer_bytes_total", engine=rank) > 0
            assert decode.metric("kvxfer_bytes_total", worker=rank) > 0


def test_pipeline_stages_pair_with_one_worker_even_after_both_have_reloaded_their_weights():
    """Reloaded, the weights are known only as they are in memory, in each stage's workers."""
    staged, whole = Engine(tiny("dense"), "kv_both", "-pp", 2), Engine(tiny("dense"), "kv_both")
    with serving(staged, whole):
        for engine in (staged, whole):
            engine.rpc("reload_weights", weights_path=str(tiny("dense", 1)))
        for prefill, decode in ((staged, whole), (whole, staged)):
            expected, counts = alone(whole, body := completion(300)), Counts(decode)
            assert answer(together(prefill, decode, body)) == expected
            assert counts.loaded == 299
            prefill.wait_until_empty()
