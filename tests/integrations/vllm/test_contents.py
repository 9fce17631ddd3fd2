"""Real engines compare weights, adapters and configurations by content, at start and later."""

import shutil
from types import SimpleNamespace

import pytest

from kvxfer.bench.ttft.servers import read
from tests.vllm_rig.requests import (
    Counts,
    alone,
    answer,
    ask,
    completion,
    halves,
    in_turn,
    send,
    uncached,
)
from tests.vllm_rig.servers import Engine, serving, tiny, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
LORA = ("--enable-lora", "--max-lora-rank", 8)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """`decode` has prefill's weights under another path and name, and on two ranks."""
    copy = shutil.copytree(tiny("dense"), tmp_path_factory.mktemp("weights") / "copy")
    with serving(
        Engine(tiny("dense"), "kv_producer", *LORA),
        Engine(copy, "kv_consumer", "-tp", 2, *LORA),
    ) as (prefill, decode):
        yield SimpleNamespace(prefill=prefill, decode=decode)


def assert_pairs(prefill, decode, body):
    expected, counts = alone(decode, body), Counts(decode)
    assert answer(in_turn(prefill, decode, body)) == expected
    assert counts.computed == 1 and counts.loaded


def assert_refused(prefill, decode, body, *words):
    before = len(decode.said("did not arrive: mismatch", *words))
    assert read(in_turn(prefill, decode, body))[0] == 500
    assert len(decode.said("did not arrive: mismatch", *words)) > before
    prefill.wait_until_empty()
    decode.wait_until_empty()


def reload(engine, model):
    engine.rpc("reload_weights", weights_path=str(model))


def load_adapter(engine, name, path):
    engine.post(
        "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), "load_inplace": True}
    )


def test_equal_weights_pair_whatever_their_name_path_and_ranks(rig):
    assert_pairs(rig.prefill, rig.decode, completion(100))
    assert not rig.decode.said("unchecked")


def test_weights_that_change_while_serving_are_refused_until_both_sides_have_them(rig):
    body = completion(100)
    assert_pairs(rig.prefill, rig.decode, body)
    try:
        reload(rig.prefill, tiny("dense", 1))
        assert_refused(rig.prefill, rig.decode, completion(100), "weights")
        reload(rig.decode, tiny("dense", 1))
        # Nobody has reset the prefix caches, in which the old weights left this prompt.
        assert_pairs(rig.prefill, rig.decode, body)
        reload(rig.prefill, tiny("dense"))
        assert_refused(rig.prefill, rig.decode, completion(100), "weights")
    finally:
        for engine in (rig.prefill, rig.decode):
            reload(engine, tiny("dense"))
    assert_pairs(rig.prefill, rig.decode, body)


def test_a_prompt_during_which_the_weights_change_is_not_delivered(rig):
    for_prefill, for_decode = halves(completion(300), rig.prefill)
    try:
        with rig.prefill.stalled():
            decoding, prefilling = send(rig.decode, for_decode), send(rig.prefill, for_prefill)
            wait_until(lambda: rig.prefill.holds_blocks, "prefill has begun")
            reload(rig.prefill, tiny("dense", 1))
        assert (read(prefilling)[0], read(decoding)[0]) == (200, 500)
        rig.prefill.wait_until_empty()
    finally:
        reload(rig.prefill, tiny("dense"))


def test_a_load_that_began_under_decodes_old_weights_is_not_used_or_cached(rig):
    for_prefill, for_decode = halves(body := completion(100), rig.prefill)
    decoding = send(rig.decode, for_decode)
    wait_until(lambda: rig.decode.holds_blocks, "the load waits")
    try:
        reload(rig.decode, tiny("dense", 1))
        ask(rig.prefill, for_prefill)
        assert [answer(decoding), ask(rig.decode, body)] == [alone(rig.decode, body)] * 2
    finally:
        reload(rig.decode, tiny("dense"))


def test_an_adapter_that_vllm_reads_again_from_changed_files_pairs_only_once_reloaded(
    rig, tmp_path
):
    folder, body = shutil.copytree(tiny("adapter"), tmp_path / "a"), completion(100, model="law")
    load_adapter(rig.prefill, "law", folder)
    ask(rig.prefill, body)
    load_adapter(rig.prefill, "evicts it", tiny("adapter"))
    shutil.copytree(tiny("adapter", 1), folder, dirs_exist_ok=True)
    load_adapter(rig.decode, "law", folder)
    assert_refused(rig.prefill, rig.decode, body, "adapter")
    load_adapter(rig.prefill, "law", folder)
    assert_pairs(rig.prefill, rig.decode, body)


def test_adapters_pair_by_what_was_loaded_and_not_by_name_or_path(rig, tmp_path):
    ours, theirs = (shutil.copytree(tiny("adapter"), tmp_path / name) for name in "ab")
    load_adapter(rig.prefill, "sql", ours)
    load_adapter(rig.decode, "sql", theirs)
    body = completion(100, model="sql")
    assert ask(rig.decode, uncached(body)) != alone(rig.decode, completion(body["prompt"]))
    assert_pairs(rig.prefill, rig.decode, body)

    for folder in (ours, theirs):
        shutil.copytree(tiny("adapter", 1), folder, dirs_exist_ok=True)
    assert_pairs(rig.prefill, rig.decode, completion(100, model="sql"))  # neither has read them
    load_adapter(rig.prefill, "sql", ours)
    assert_refused(rig.prefill, rig.decode, completion(100, model="sql"), "adapter")
    load_adapter(rig.decode, "sql", theirs)
    assert_pairs(rig.prefill, rig.decode, body)


@pytest.fixture(scope="module")
def others(rig):
    """Decodes that differ from prefill in one thing each."""
    engines = {
        "weights": Engine(tiny("dense", 1), "kv_consumer", "--served-model-name", tiny("dense")),
        "configuration": Engine(
            tiny("dense"), "kv_consumer", "--hf-overrides", '{"rms_norm_eps": 0.1}'
        ),
        "unchecked": Engine(tiny("dense", 1), "kv_consumer", check_weights=False),
        "dtype": Engine(tiny("dense"), "kv_consumer", "--dtype", "bfloat16"),
    }
    yield {name: engine.start() for name, engine in engines.items()}
    for engine in engines.values():
        engine.kill()


@pytest.mark.parametrize(
    ("differs", "word"),
    [
        ("weights", "weights, by checkpoint"),
        ("configuration", "configuration"),
        ("dtype", "head_dim"),
    ],
)
def test_a_difference_at_start_is_refused_by_name_and_frees_prefill(rig, others, differs, word):
    for _ in range(2):
        assert_refused(rig.prefill, others[differs].wait(), completion(100), word)


def test_an_operator_may_accept_other_weights(rig, others):
    counts = Counts(decode := others["unchecked"].wait())
    assert answer(in_turn(rig.prefill, decode, completion(100)))
    assert counts.loaded == 99
