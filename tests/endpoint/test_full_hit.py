"""A receiver that has every token still gets the payload, and still compares the tag."""

import pytest

from tests.endpoint.faults.support import DST, SPEC, SRC, TOKENS, move, outcomes
from tests.harness.endpoints import until


@pytest.mark.parametrize("checksum", [False, True])
def test_nothing_moves_but_the_payload(cluster, checksum):
    sender, receiver = cluster.sender(SPEC, checksum=checksum), cluster.receiver(SPEC)

    def begin(id, tag="same", **options):
        if id.startswith("expected"):
            receiver.expect(id, DST, TOKENS, skip_tokens=TOKENS, tag="same")
        sender.send(id, receiver.address, SRC, TOKENS, tag=tag, **options)
        if id.startswith("offered"):
            until(lambda: receiver.api("offers"))
            receiver.expect(id, DST, TOKENS, skip_tokens=TOKENS, tag="same")

    for first in "expected", "offered":
        begin(id := f"{first} plain")
        assert outcomes(id, sender, receiver) == ("ok", "ok")  # with no layer ready

        begin(id := f"{first} with a payload", has_payload=True)
        until(lambda: receiver.api("status")["transfers"][0]["state"] == "moving")
        sender.on(id, "set_payload", b"first token")
        assert outcomes(id, sender, receiver) == ("ok", "ok")
        assert (receiver.on(id, "payload"), receiver.on(id, "nbytes")) == (b"first token", 0)

        begin(id := f"{first} and cancelled", has_payload=True)
        sender.on(id, "cancel")
        assert outcomes(id, sender, receiver) == ("cancelled", "cancelled")

        begin(id := f"{first} with another tag", tag="other")
        assert outcomes(id, sender, receiver) == ("mismatch", "mismatch")
    assert receiver.holds_only()
    move(sender, receiver, "after")
