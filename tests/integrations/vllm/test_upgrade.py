"""A fleet is upgraded one server at a time: an engine of the first release beside a new one."""

import pytest

from kvxfer.bench.ttft.servers import read
from tests.compatibility import released
from tests.vllm_rig.requests import Counts, alone, ask, completion, send, tokens
from tests.vllm_rig.servers import BY_TOKEN, Engine, Router, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def engines():
    old = Engine(tiny("window"), "kv_both", *BY_TOKEN, path=released.tree())
    with serving(old, Engine(tiny("window"), "kv_both", *BY_TOKEN)) as (old, new):
        assert new.said("sampled the model") and not old.said("sampled the model")
        yield old, new


@pytest.mark.parametrize("upgraded", ["prefill", "decode"])
def test_either_side_may_be_the_new_one_which_warns_that_contents_are_unchecked(engines, upgraded):
    old, new = engines
    prefill, decode = (new, old) if upgraded == "prefill" else (old, new)
    expected, counts = alone(decode, body := completion(310)), Counts(decode)
    warnings = len(new.said("WARNING", "unchecked"))
    with Router([prefill], decode, mooncake=True) as router:
        assert ask(router.wait(), body) == expected
        assert (counts.loaded, counts.computed) == (309, 1)
        if decode is new:  # the old prefill sends only a part of the window's first block
            shorter = completion(body["prompt"][:288] + tokens(3))
            assert ask(router, shorter) == alone(decode, shorter)
    assert len(new.said("WARNING", "unchecked")) == warnings + 1
    prefill.wait_until_empty()


@pytest.mark.parametrize("order", [1, -1], ids=["old prefill", "old decode"])
def test_a_prompt_still_never_gets_the_cache_of_another(engines, order):
    prefill, decode = engines[::order]
    params = {
        "transfer_id": f"other{order}",
        "remote_bootstrap_addr": f"http://127.0.0.1:{prefill.bootstrap_port}",
        "remote_engine_id": "kvxfer-dp0",
    }
    ask(prefill, completion(50, kv_transfer_params=params | {"do_remote_decode": True}))
    other = completion(50, kv_transfer_params=params | {"do_remote_prefill": True})
    assert read(send(decode, other))[0] == 500
    assert decode.said("mismatch: tag")
    prefill.wait_until_empty()
