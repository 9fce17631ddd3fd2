"""A prefix's name has all that decides its cache, and nothing else."""

import os
import random

import numpy as np
import pytest

from kvxfer import PrefixNames
from kvxfer.native import _core

TOKENS = list(range(100, 200))


def test_a_name_depends_on_neither_the_step_nor_the_order_nor_later_tokens():
    names, lengths = PrefixNames(TOKENS), list(range(1, 101))
    one_by_one = dict(zip(lengths, PrefixNames(np.array(TOKENS)).names(1, 100, 1), strict=True))
    random.Random(0).shuffle(lengths)
    assert {length: names.name(length) for length in lengths} == one_by_one
    assert names.names(16, 100, 16) == [one_by_one[length] for length in range(16, 101, 16)]
    assert PrefixNames([*TOKENS[:40], 7]).name(40) == one_by_one[40]
    assert len(set(one_by_one.values())) == 100


def test_names_are_the_same_in_every_release():
    names = PrefixNames([1, 2, 3], b"salt", [(2, b"image")])
    assert [name.hex()[:16] for name in names.names(2, 3, 1)] == [
        "16e0b42e9b03114d",
        "0c9d20093848acff",
    ]


def test_whatever_decides_the_cache_changes_the_name():
    variants = [
        PrefixNames(TOKENS),
        PrefixNames([0, *TOKENS[1:]]),
        PrefixNames([*TOKENS[:49], 0]),
        PrefixNames(TOKENS, b"salt"),
        PrefixNames(TOKENS, b"other salt"),
        PrefixNames(TOKENS, media=[(49, b"cat")]),
        PrefixNames(TOKENS, media=[(49, b"dog")]),
        PrefixNames(TOKENS, media=[(48, b"cat")]),
        PrefixNames(TOKENS, media=[(3, b"dog"), (49, b"cat")]),
        PrefixNames(TOKENS, lookahead=1),
        PrefixNames([*TOKENS[:50], 0], lookahead=1),
    ]
    assert len({each.name(50) for each in variants}) == len(variants)
    assert PrefixNames(TOKENS, media=[(50, b"cat")]).name(50) == variants[0].name(50)


def test_a_context_cannot_pose_as_tokens():
    first = np.array([5], "<u4").tobytes()
    assert PrefixNames([5, 6]).name(2) != PrefixNames([6], first).name(1)


def test_the_tokens_may_grow():
    names = PrefixNames(tokens := TOKENS[:10], lookahead=2)
    with pytest.raises(ValueError, match="needs 11 tokens, but there are 10"):
        names.name(9)
    assert names.longest == 8
    tokens += TOKENS[10:]
    assert names.name(50) == PrefixNames(TOKENS, lookahead=2).name(50)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None,), "tokens must be a sequence"),
        (([-1],), "tokens must be integers"),
        (([1.5],), "tokens must be integers"),
        (([1], "salt"), "context must be"),
        (([1], b"", None), "media must be"),
        (([1], b"", [(0, b"a"), (0, None)]), "each of media"),
        (([1], b"", [(-1, b"a")]), "a position of media"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        PrefixNames(*arguments).name(1)


@pytest.mark.parametrize("spread", [2**64, 64], ids=["digests", "crowded"])
def test_the_native_set_of_keys_equals_pythons(spread):
    dice, keys, expected = random.Random(0), _core.KeySet(1000), set()
    known = [
        (dice.randrange(1, spread) * (1 + 2**32 * n) % 2**64).to_bytes(8, "little")
        for n in range(300)
    ]
    for _ in range(300):
        added, removed = (dice.sample(known, dice.randrange(40)) for _ in "ab")
        keys.update(b"".join(added), b"".join(removed))
        expected = expected - set(removed) | set(added)
        assert {key for key in known if key in keys} == expected and len(keys) == len(expected)
    listed = keys.keys()
    assert {listed[at : at + 8] for at in range(0, len(listed), 8)} == expected


def test_it_holds_no_more_than_its_limit():
    keys = _core.KeySet(10)
    keys.update(os.urandom(800), b"")
    assert len(keys) == 10
    with pytest.raises(ValueError, match="8 bytes each"):
        keys.update(b"short", b"")
