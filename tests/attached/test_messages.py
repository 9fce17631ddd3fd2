"""A daemon reads only what a program may send, and a program only what a daemon may."""

import pytest

from kvxfer.attached import messages


def test_a_message_is_read_by_its_type_and_a_later_releases_field_is_passed_over():
    read = messages.from_program({"type": "cancel", "id": "a", "novel": 1})
    assert read == messages.Cancel("a")
    assert messages.from_daemon({"type": "draining"}) == messages.Draining()


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"type": "cancel", "id": 1}, "Expected `str`"),
        ({"type": "draining"}, "Invalid value 'draining'"),
        ({"type": ["cancel"]}, "Expected `str`"),
        ({"id": "a"}, "missing required field `type`"),
        (["cancel"], "Expected `object`"),
        (None, "Expected `object`"),
    ],
)
def test_anything_else_is_a_value_error(wrong, complaint):
    with pytest.raises(ValueError, match=complaint):
        messages.from_program(wrong)
