"""`kvxfer bench ttft`, on a CPU with a tiny model."""

import json
import os
import shlex
import subprocess

import pytest

from tests.vllm_rig import servers
from tests.vllm_rig.network import only_loopback

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_it_times_one_engine_and_both_ways_to_call_the_connector(tmp_path):
    command = [
        *(servers.VENV / "bin/python", "-m", "kvxfer", "bench", "ttft", "--transport", "tcp"),
        *("--model", servers.tiny("dense"), "--no-nixl", "--tokens", "200", "--runs", "2"),
        *("--vllm-flags", shlex.join(map(str, servers.CPU_FLAGS)), "--json"),
        *("--logs", tmp_path / "logs"),
    ]
    with only_loopback():
        output = subprocess.check_output(command, env=os.environ | servers.CPU_ENVIRONMENT)
    rows = {row["way"]: row for row in json.loads(output)["rows"]}
    assert list(rows) == ["one engine", "kvxfer", "kvxfer, called in turn"]
    assert all(0 < row["prefill"] <= row["first_token"] <= row["most"] for row in rows.values())
    assert "tcp with" in (tmp_path / "logs/kvxfer-decode.log").read_text()
