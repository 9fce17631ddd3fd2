import json
import subprocess
import urllib.parse

import pytest

from tests.daemon.processes import ITERATION_BYTES, WORKLOAD, free_port, get, until


def test_both_daemons_count_every_byte_and_prefill_lingers_for_a_scrape(start, start_decode):
    decode = start_decode("--pool-size 1MiB")
    prefill = start(f"prefill --to {decode.address} --metrics 127.0.0.1:0 --linger 100 {WORKLOAD}")
    until(lambda: "Verified" in prefill.stdout)
    for daemon, direction in (prefill, "sent"), (decode, "received"):
        moved = daemon.metric("kvxfer_bytes_total", direction=direction, transport="shm")
        assert moved == 4 * ITERATION_BYTES
        assert daemon.metric("kvxfer_transfers_total", direction=direction, outcome="ok") == 8
        assert daemon.metric("kvxfer_transfer_seconds_count") == 8
        assert daemon.metric("kvxfer_free_blocks") == daemon.metric("kvxfer_pool_blocks") > 0
        assert daemon.get("/healthz")[0] == daemon.get("/readyz")[0] == 200
        assert daemon.get("/nothing")[0] == 404
    status = json.loads(decode.get("/status")[1])
    assert status["pool"]["blocks"] == 2**20 // (ITERATION_BYTES // 10)
    prefill.process.terminate()
    assert prefill.wait() == 0


def test_a_daemon_that_is_starting_is_not_ready(start):
    prefill = start(f"prefill --to 127.0.0.1:{free_port()} --metrics 127.0.0.1:0")
    assert prefill.get("/readyz") == (503, "starting\n")


@pytest.fixture
def pair(start, start_decode):
    decode = start_decode()
    prefill = start(f"prefill --to {decode.address} --metrics 127.0.0.1:0 --duration 99 {WORKLOAD}")
    until(lambda: prefill.metric("kvxfer_transfers_total"))
    return prefill, decode


@pytest.mark.slow
def test_promtool_accepts_both_daemons_metrics(pair):
    for daemon in pair:
        text = daemon.get("/metrics")[1]
        assert "kvxfer_bytes_total{" in text
        done = subprocess.run(
            ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_real_prometheus_answers_a_throughput_query(pair, start, tmp_path):
    job = {"job_name": "kvxfer", "static_configs": [{"targets": [daemon.web for daemon in pair]}]}
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={config} --storage.tsdb.path={tmp_path} --web.listen-address={address}"
    start(flags, command=["prometheus"])
    query = urllib.parse.urlencode(
        {"query": "sum by (direction) (rate(kvxfer_bytes_total[5s])) > 0"}
    )

    def directions():
        code, text = get(f"http://{address}/api/v1/query?{query}")
        found = json.loads(text)["data"]["result"] if code == 200 else []
        return {series["metric"]["direction"] for series in found}

    until(lambda: directions() == {"sent", "received"})
