"""What the codec reads and writes, beyond what the fuzz and the released builds check."""

import enum

import msgpack
import numpy as np
import pytest

from kvxfer.protocol import codec, messages


class Number(enum.IntEnum):
    SEVEN = 7


class Text(str):
    def __str__(self):
        return "not its content"


@pytest.mark.parametrize(
    ("tag", "plain"),
    [(np.str_("a"), "a"), (Text("a"), "a"), (np.bytes_(b"a"), b"a"), (Number.SEVEN, 7)],
)
def test_a_callers_subclass_travels_as_its_base(tag, plain):
    offer = messages.Offer(Text("id"), 1, 1, 16, np.float64(2.5), [0], False, tag)
    read = codec.decode(codec.encode(offer))
    assert (read.id, read.seconds, read.tag, type(read.tag)) == ("id", 2.5, plain, type(plain))


def test_a_later_releases_message_is_a_heartbeat_that_keeps_its_number():
    read = codec.decode(msgpack.packb({"type": "novel", "link": b"c", "n": 9, "more": [1]}))
    assert read == messages.Ping(connection=b"c", n=9)


def test_a_later_releases_field_is_passed_over():
    read = codec.decode(msgpack.packb({"type": "stopped", "id": "a", "ticket": 3, "novel": 1}))
    assert read == messages.Stopped("a", epoch=3)


@pytest.mark.parametrize("epoch", [-1, "3", None, 2.5])
def test_a_known_message_with_a_wrong_field_is_refused_by_name(epoch):
    with pytest.raises(ValueError, match="ticket"):
        codec.decode(msgpack.packb({"type": "stopped", "id": "a", "ticket": epoch}))
