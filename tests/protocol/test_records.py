"""The native handshake reads a record exactly as `protocol/messages.py` declares it."""

from collections import Counter
from random import Random

import msgpack
import pytest

from kvxfer import CacheSpec
from kvxfer.cache.memory import dense_placement
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol import codec, messages
from kvxfer.protocol.contents import identity, mismatch
from kvxfer.util import limits
from tests.endpoint.faults.script import table
from tests.protocol.test_fuzz import ROUNDS, SEED, damaged

POOL = dense_placement(CacheSpec(2, 1, 4, 2, "uint8"), 8, False)
LAYOUT = LayoutMap(POOL, POOL).native
OFFER = {"type": "offer", "id": "ä€😀", "ticket": 1, "channel": 1, "tokens": 4, "seconds": 1.5}
OFFER |= {"shares": [0], "confirms": True, "tag": b"tag", "has_payload": True, "priority": -3}
RECORDS = [
    OFFER,
    OFFER | {"blocks": table([1, 2]), "upto": 4, "slot": 0, "generation": 2**64 - 1},
    OFFER | {"contents": {"weights": {"sha": "1"}}, "layer": 1, "into": table([3, 4])},
    {"type": "want", "id": "a", "seconds": 3},
    {"type": "grant", "id": "a", "ticket": 1, "skip": 0, "blocks": table([1, 2]), "priority": 1},
    {"type": "extend", "id": "a", "ticket": 1, "upto": 4, "blocks": table([1, 2])},
    {"type": "confirm", "id": "a", "ticket": 1, "payload": b"token", "checksums": [0, 2**64 - 1]},
    {"type": "ack", "id": "a", "bytes": 9, "waited": 0.0, "wire": 0.25},
]


def read_natively(data, sending=True):
    """Return the handshake if it took the message for a record, or else why not."""
    handshake = _core.Handshake(sending, 3)
    handshake.connect(peer := handshake.new_peer("peer"), LAYOUT)
    try:
        return (handshake,) if handshake.receive(peer, data) else "left"
    except ValueError as error:
        return str(error)


def is_declared(data):
    try:
        return isinstance(codec.decode(data), messages.Record)
    except ValueError:
        return False


def is_taken(fields):
    return not isinstance(read_natively(msgpack.packb(fields)), str)


def test_it_takes_no_record_that_breaks_the_declaration():
    random, results = Random(SEED), Counter()
    for _ in range(300 * ROUNDS):
        data = msgpack.packb(random.choice(RECORDS))
        if random.random() < 0.7:
            data = msgpack.packb(damaged(msgpack.unpackb(data), random))
        elif isinstance(bytes_damaged := damaged(data, random), bytes):
            data = bytes_damaged
        sending = random.random() < 0.5
        if taken := not isinstance(result := read_natively(data, sending), str):
            assert is_declared(data), data
            assert {notice.state.id for notice in result[0].take_notices()} <= {
                codec.decode(data).id
            }
        results[taken] += 1
    assert min(results[True], results[False]) > 30 * ROUNDS


@pytest.mark.parametrize("fields", RECORDS)
def test_it_passes_over_the_fields_of_a_later_release(fields):
    deep = [1.5, None, {2: b"x"}, msgpack.ExtType(1, b"abcd"), -(2**40), "x" * 70_000]
    assert is_taken(fields) and is_taken({"novel": deep} | fields | {"newer": deep})


@pytest.mark.parametrize(
    ("record", "field", "longest"),
    [
        (0, "id", "€" * limits.MAX_ID_CHARS),
        (0, "tag", b"x" * limits.MAX_TAG_BYTES),
        (0, "tokens", limits.MAX_TOKENS),
        (0, "priority", limits.MAX_PRIORITY),
        (6, "payload", b"x" * limits.MAX_PAYLOAD_BYTES),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_its_bounds_are_the_declared_ones(record, field, longest):
    beyond = longest + (1 if isinstance(longest, int) else longest[:1])
    assert is_taken(RECORDS[record] | {field: longest})
    assert not is_taken(RECORDS[record] | {field: beyond})


@pytest.mark.parametrize(
    "text", [b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe2\x82", b"\x80"]
)
def test_an_id_must_be_utf_8(text):
    data = msgpack.packb(RECORDS[3] | {"id": "?" * len(text)}).replace(b"?" * len(text), text)
    assert read_natively(data) == "the message is malformed"


def test_no_nesting_or_length_exhausts_the_reader():
    for value in b"\x91" * 1_000_000, b"\xdd\xff\xff\xff\xff", b"\xc6\x7f\xff\xff\xff":
        assert read_natively(b"\x81\xa1x" + value) == "the message is malformed"


@pytest.mark.parametrize(
    ("sent", "wanted", "equal"),
    [
        (1, True, True),
        ("1", b"1", False),
        (1, "1", False),
        (0, None, False),
        (-1, 2**64 - 1, False),
    ],
)
def test_tags_are_compared_as_python_compares_them(sent, wanted, equal):
    both = identity(1, sent, None), identity(1, wanted, None)
    assert (_core.difference(*both) is None) == equal
    assert equal or f"is {sent!r} at a sender and {wanted!r} at" in mismatch("a", *both).message


def test_a_tag_is_the_same_in_any_encoding():
    short, long = (_core.Identity(1, tag, b"") for tag in (b"\x07", b"\xd1\x00\x07"))
    assert _core.difference(short, long) is None
