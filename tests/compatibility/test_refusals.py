"""What a release does not know of, a full hit's payload and a misfit's ids, holds nobody up."""

import pytest

from tests.compatibility.pair import PATHS, TOKENS, Pair, shape


@pytest.mark.parametrize("path", PATHS)
def test_a_full_hit_with_a_payload_ends_well(sides, direction, path):
    pair = Pair(*sides, path, "receiver")
    pair.expect(request := pair.request("all cached"), skip_tokens=TOKENS)
    pair.send(request, has_payload=True)
    pair.sender.on(request.id, "set_payload", b"first token")
    pair.check_arrived(request, skip=TOKENS)
    if direction[1] == "current" and not path.private:  # only a pull tells that one will come
        assert pair.receiver.on(request.id, "payload") == b"first token"
    pair.move("after")


@pytest.mark.parametrize("listener", ["Sender", "Receiver"])
def test_whoever_dials_a_misfit_learns_of_it(sides, listener):
    sender, receiver = (
        build.end(
            kind,
            shape(16, "NHD", False) | {"head_dim": head_dim},
            True,
            transport="tcp",
            listen="127.0.0.1:0" if kind == listener else None,
        )
        for build, kind, head_dim in zip(sides, ("Sender", "Receiver"), (8, 16), strict=True)
    )
    if listener == "Sender":
        (dialer := receiver).expect("a", blocks=[0], num_tokens=1, source=sender.address)
    else:
        (dialer := sender).send("a", to=receiver.address, blocks=[0], num_tokens=1)
    outcome = dialer.outcome("a")
    assert outcome.startswith("mismatch") and "head_dim is 8 at the sender" in outcome
