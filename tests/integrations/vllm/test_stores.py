"""Real engines under MultiConnector, beside one of vLLM's own stores."""

from functools import partial

import pytest

from tests.vllm_rig.requests import Counts, alone, answer, ask, completion, in_turn, together
from tests.vllm_rig.servers import BY_TOKEN, Engine, beside, serving, tiny, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """By the place of our connector. Of vLLM's stores, only this one runs without a GPU."""

    def engine(place):
        settings = {"shared_storage_path": str(tmp_path_factory.mktemp("store"))}
        store = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": settings}
        return Engine(tiny("dense"), "kv_both", *BY_TOKEN, wrap=partial(beside, store, place))

    with serving(engine("first"), engine("last")) as (first, last):
        yield {"first": first, "last": last}


@pytest.mark.parametrize("route", [in_turn, together])
@pytest.mark.parametrize(("ours", "theirs"), [("first", "last"), ("last", "first")])
def test_caches_move_in_either_order_with_and_without_hits_in_the_store(
    engines, ours, theirs, route
):
    prefill, decode = engines[ours], engines[theirs]
    body, counts = completion(100), Counts(decode)
    moved = answer(route(prefill, decode, body))
    assert (counts.loaded, counts.computed) == (99, 1)
    assert moved == alone(decode, body)

    ask(decode, body)
    for engine in (prefill, decode):
        engine.wait_until_empty()
        engine.post("/reset_prefix_cache")
    stored, counts = Counts(prefill), Counts(decode)
    assert answer(route(prefill, decode, body)) == pytest.approx(moved, abs=1e-3)
    assert stored.loaded == 96
    assert counts.loaded == (99 if theirs == "first" else 96)
    prefill.wait_until_empty()
    wait_until(lambda: decode.transfers(direction="received", outcome="ok"), "metrics arrive")
