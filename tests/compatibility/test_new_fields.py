"""A release passes over the spec fields that it does not know, so some links must be refused."""

import pytest

from kvxfer import CacheGroup, CacheSpec, StatePart
from tests.compatibility.released import RELEASES
from tests.harness.endpoints import Cluster, Path

PLAIN = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 8, "block_size": 4, "dtype": "float32"}
STATE = {"name": "g", "layers": [0], "state": True}
# Our fields, and those of a release's spec that it would otherwise take ours to fit.
MISREAD = {
    "context": ({"tp_size": 2, "cp_size": 2}, {}),
    "split": ({"groups": [CacheGroup("g", [0], split=2)]}, {}),
    "parts": (
        {"groups": [CacheGroup(**STATE, state_parts=[StatePart(2, 4)])]},
        {"groups": [STATE]},
    ),
}


@pytest.fixture
def link(builds, request):
    """Starts a transfer between this build and a release, and returns the dialer's outcome."""
    kind, dials = request.param
    other = "Receiver" if kind == "Sender" else "Sender"

    def start(ours, theirs):
        new_listens, old_listens = (None if x else "127.0.0.1:0" for x in (dials, not dials))
        new = cluster.start(kind, CacheSpec(**PLAIN | ours), 4, listen=new_listens)
        shape = PLAIN | {"layout": "NHD"} | theirs
        old = builds[RELEASES[0]].end(other, shape, True, transport="tcp", listen=old_listens)
        for end, peer, its_kind in ((new, old, kind), (old, new, other)):
            request = {"blocks": [1], "num_tokens": 4, "timeout": 30}
            if its_kind == "Sender":
                end.send("a", to=peer.address, **request)
                end.ready("a")
            else:
                end.expect("a", source=peer.address, **request)
        if not dials:
            return old.outcome("a")
        return "ok" if new.outcome("a") == "ok" else str(new.on("a", "error"))

    with Cluster(Path("tcp")) as cluster:
        yield start


each_way = pytest.mark.parametrize(
    "link",
    [(kind, dials) for kind in ("Sender", "Receiver") for dials in (True, False)],
    indirect=True,
    ids=str,
)


@each_way
@pytest.mark.parametrize("case", MISREAD)
def test_a_link_that_needs_a_new_field_is_refused_and_names_the_versions(link, case):
    outcome = link(*MISREAD[case])
    assert outcome.startswith("protocol") and "version 1" in outcome and "version 2" in outcome


@each_way
def test_a_release_does_not_pass_over_drafts(link):
    outcome = link({"num_layers": 2, "draft_layers": 1}, {})
    assert outcome.startswith("mismatch") and "num_layers is" in outcome


@pytest.mark.parametrize("link", [("Receiver", True), ("Receiver", False)], indirect=True, ids=str)
def test_a_release_does_not_quantize(link):
    outcome = link({"dtype": "fp8", "quantize": True}, {"dtype": "float16"})
    assert outcome.startswith("mismatch") and "dtype is" in outcome


@each_way
def test_new_fields_that_a_link_does_not_need_are_no_obstacle(link):
    ours = {"num_layers": 2, "draft_layers": 1, "quantize": True, "cp_interleave": 4}
    assert link(ours, {"num_layers": 2}) == "ok"
