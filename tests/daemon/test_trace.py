import itertools
import json

import pytest

from kvxfer.daemon.trace import Span, write_trace
from tests.daemon.processes import GEOMETRY, WORKLOAD, report


def spans(path, kind):
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == kind]


def test_a_wait_runs_from_ready_to_moving_and_no_spans_cross_on_a_track(tmp_path):
    path = tmp_path / "trace.json"
    computes = [Span("prefill", "compute", "a", n, n, n + 1) for n in range(3)]
    transfers = [Span("decode", "transfer", "a", n, 4 + n, 5 + n) for n in range(3)]
    write_trace(path, computes + transfers)
    waits = spans(path, "wait")
    assert [(wait["ts"], wait["dur"]) for wait in waits] == [(1e6, 3e6), (2e6, 3e6), (3e6, 3e6)]
    assert len({wait["tid"] for wait in waits}) == 3
    assert len({span["tid"] for span in spans(path, "transfer")}) == 1


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_loopback_traces_every_layer_of_every_request(tmp_path, transport):
    path = tmp_path / "trace.json"
    report(f"loopback {GEOMETRY} {WORKLOAD} --transport {transport} --trace", path)
    ids = {span["args"]["transfer"] for span in spans(path, "compute")}
    assert len(ids) == 8
    for kind in ("compute", "wait", "transfer"):
        found = {(span["args"]["transfer"], span["args"]["layer"]) for span in spans(path, kind)}
        assert found == set(itertools.product(ids, range(3))), kind
