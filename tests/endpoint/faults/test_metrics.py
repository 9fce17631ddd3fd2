"""Waiting is not counted as moving, and failures are counted by their reason."""

import time

from kvxfer import CacheSpec
from tests.endpoint.faults.support import WITHOUT_GPU, metrics_text, outcomes
from tests.harness.endpoints import until

SPEC = CacheSpec(3, 1, 1000, 100, "uint8")
REQUEST = range(10), 1000  # 2 MB a layer


@WITHOUT_GPU
def test_bytes_queueing_and_time_on_the_wire_are_told_apart(cluster):
    sender, receiver = ends = cluster.sender(SPEC, 10), cluster.receiver(SPEC, 10)
    sender.api("connect", receiver.address)
    sender.send("request-good", receiver.address, *REQUEST)
    until(lambda: receiver.api("offers"))
    time.sleep(0.4)
    receiver.expect("request-good", *REQUEST)
    for layer in range(3):
        time.sleep(0.1 * bool(layer))
        sender.ready("request-good", [layer])
        until(lambda: receiver.metric("kvxfer_bytes_total") == (layer + 1) * 2_000_000)  # noqa: B023
    assert outcomes("request-good", *ends) == ("ok", "ok")

    for id, timeout in ("request-late", 0.05), ("request-dropped", 60):
        receiver.expect(id, *REQUEST)
        sender.send(id, receiver.address, *REQUEST, timeout=timeout)
        if timeout == 60:
            sender.on(id, "cancel")
        assert "ok" not in outcomes(id, *ends)

    whole, waited, wire = (
        sender.metric(f"kvxfer_{name}_seconds_sum") for name in ("transfer", "grant_wait", "wire")
    )
    assert waited >= 0.4 and 0 < wire <= whole - 0.4 - 0.1
    for end in ends:
        assert end.metric("kvxfer_bytes_total") == 6_000_000
        for outcome in "ok", "expired", "cancelled":
            assert end.metric("kvxfer_transfers_total", outcome=outcome) == 1
        assert end.metric("kvxfer_transfers_total") == 3
        assert end.metric("kvxfer_transfer_seconds_count") == 1
        assert "request-" not in end.run(metrics_text)
