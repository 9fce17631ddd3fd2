"""`kvxfer bench ttft`, `itl` and `prefixes`, on a CPU with a tiny model."""

import json
import os
import shlex
import subprocess

import pytest

from tests.engine_rig.network import only_loopback
from tests.vllm_rig import servers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
SHORTENED = (
    "-c",
    """
from kvxfer.bench.itl import decoding
from kvxfer.cli import main
decoding.PROMPT_TOKENS, decoding.NEW_TOKENS = 8, 24
main()
""",
)


def bench(*arguments):
    return {row["way"]: row for row in run(*arguments)["rows"]}


def run(line, logs, program=("-m", "kvxfer")):
    command = [
        *(servers.VENV / "bin/python", *program, "bench", *line.split()),
        *("--model", servers.tiny("dense"), "--json", "--logs", logs),
        *("--vllm-flags", shlex.join(map(str, servers.CPU_FLAGS))),
    ]
    with only_loopback():
        output = subprocess.check_output(command, env=os.environ | servers.CPU_ENVIRONMENT)
    return json.loads(output)


def test_it_times_one_engine_and_both_ways_to_call_the_connector(tmp_path):
    rows = bench("ttft --transport tcp --no-nixl --tokens 200 --runs 2", tmp_path / "logs")
    assert list(rows) == ["one engine", "kvxfer", "kvxfer, called in turn"]
    assert all(0 < row["prefill"] <= row["first_token"] <= row["most"] for row in rows.values())
    assert "tcp with" in (tmp_path / "logs/kvxfer-decode.log").read_text()


def test_it_times_a_decode_alone_and_while_caches_arrive(tmp_path):
    rows = bench("itl --tokens 200 --runs 1", tmp_path / "logs", SHORTENED)
    assert list(rows) == ["undisturbed", "caches arriving"]
    assert rows["undisturbed"]["gb_per_s"] == 0 < rows["caches arriving"]["gb_per_s"]
    assert all(row["mean_ms"] > 0 and row["p50_ms"] <= row["p99_ms"] for row in rows.values())


def test_it_times_a_fetched_prefix_a_miss_and_the_holders_decoding(tmp_path):
    report = run("prefixes --transport tcp --tokens 256 --runs 1", tmp_path / "logs", SHORTENED)
    (held,), (undisturbed, serving) = report["held"], report["holder"]
    assert held["ratio"] == held["fetched_ms"] / held["computed_ms"] and held["fetches"] == 1
    assert [row["tokens"] for row in report["missed"]] == [32, 256]
    assert undisturbed["gb_per_s"] == 0 < serving["gb_per_s"]
