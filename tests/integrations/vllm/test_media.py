"""Real engines with a tiny vision model compare images by content."""

import shutil
from types import SimpleNamespace

import pytest

from tests.vllm_rig.requests import (
    Counts,
    about,
    alone,
    answer,
    ask,
    halves,
    in_turn,
    status,
    tokens,
    uncached,
    without_images,
)
from tests.vllm_rig.servers import Engine, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """With both its caches off, `counting` names images by the number of their request.

    vLLM's own hash of an image covers the model's path, which differs too.
    """
    copy = shutil.copytree(tiny("vision"), tmp_path_factory.mktemp("weights") / "copy")
    no_caches = ("--mm-processor-cache-gb", 0, "--no-enable-prefix-caching")
    with serving(Engine(tiny("vision"), "kv_both"), Engine(copy, "kv_both", *no_caches)) as engines:
        yield SimpleNamespace(hashing=engines[0], counting=engines[1])


def question():
    return " ".join(f"w{token}" for token in tokens(20))


def test_equal_images_pair_under_any_path_and_setting(rig):
    for prefill, decode in ((rig.hashing, rig.counting), (rig.counting, rig.hashing)):
        body = uncached(about((200, 0, 0), question()))
        expected, counts = alone(decode, body), Counts(decode)
        assert answer(in_turn(prefill, decode, body)) == expected
        assert counts.computed == 1 and counts.loaded > 64


def test_other_images_under_one_name_are_refused(rig):
    text = question()
    for_prefill, for_decode = halves(about((0, 200, 0), text, uuid="cat"), rig.counting)
    ask(rig.counting, for_prefill)
    assert status(rig.hashing, for_decode | about((0, 0, 200), text, uuid="cat")) == 500
    assert rig.hashing.said("mismatch", "media, by data")
    rig.counting.wait_until_empty()


def test_decode_may_get_the_tokens_without_their_images_and_still_tells_those_apart(rig):
    text, answers = question(), []
    for colour in ((255, 255, 0), (0, 0, 90)):
        body = about(colour, text)
        answers.append(ask(rig.hashing, without_images(rig.counting, body)))
        assert answers[-1] == alone(rig.counting, body)
    assert answers[0] != pytest.approx(answers[1], abs=0.01)


def test_a_decode_without_the_images_fails_rather_than_compute_their_tokens(rig):
    body = about((0, 255, 255), question())
    for_decode = without_images(rig.counting, body)
    rig.counting.drop_held_caches()
    assert status(rig.hashing, for_decode) == 500
    assert ask(rig.hashing, without_images(rig.counting, body)) == alone(rig.counting, body)
