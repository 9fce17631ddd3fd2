"""The transfer benchmarks run and verify what they move. No test judges a speed."""

import json
import re
import subprocess

import numpy as np
import pytest

from kvxfer.bench.transfer.conversions import CASES
from kvxfer.bench.transfer.peers import merge
from tests.daemon.processes import KVXFER, ROOT, environment, error_of, patched, report, run

SWEEP = "bench transfer --fragments 256,16KiB --size 2MiB --seconds 0.01"


def test_a_sweep_gives_a_table_json_and_a_plot(tmp_path):
    saved, plot = tmp_path / "sweep.json", tmp_path / "sweep.png"
    done = run(f"{SWEEP} --transport shm --beside limits", "--save", saved, "--plot", plot)
    assert done.returncode == 0, done.stderr
    assert re.search(r"16 KiB +scattered +4 ", done.stdout) and "memcpy: " in done.stdout
    rows = json.loads(saved.read_text())["rows"]
    assert len(rows) == 8 and all(row["verified"] for row in rows)
    assert {row["bytes"] for row in rows} == {2 << 20, 8 << 20}
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_sweep_runs_against_a_server():
    serve = [*KVXFER, "bench", "serve", "--listen", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(serve, env=environment(), cwd=ROOT, **pipes) as server:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", server.stdout.readline())[0]
            found = report(
                f"{SWEEP} --transport tcp --beside limits --concurrency 1 --to {address}"
            )
        finally:
            server.terminate()
    assert found["hosts"] == 2 and "1 raw TCP stream" in found["limits"]
    assert [row["verified"] for row in found["rows"]] == [True] * 4


def test_data_that_never_arrived_fails_a_benchmark():
    spoil = "from kvxfer.bench.transfer.pair import Pair; Pair.send = lambda pair: [1.0]"
    done = run(f"{SWEEP} --beside none --concurrency 1", command=patched(spoil))
    assert done.returncode == 1 and "WRONG" in done.stdout


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ("latency --requests 50 --beside none", "p99_us"),
        ("requests --senders 2 --seconds 0.2", "per_second"),
        pytest.param("overlap --iterations 1", "tail_ms", marks=pytest.mark.slow),
    ],
)
def test_the_other_measures(line, field):
    (row,) = report(f"bench {line}")["rows"]
    assert row["verified"] and row[field] > 0


@pytest.mark.slow
@pytest.mark.second_series
def test_each_conversion_is_timed_beside_like_shapes_and_checked():
    rows = report("bench convert --transport shm --tokens 256 --runs 1")["rows"]
    assert [row["conversion"] for row in rows] == list(CASES)
    assert all(row["verified"] and row["speed_over_like"] > 0 for row in rows)


def test_planning():
    rows = report("bench plan")["rows"]
    assert (131_072, 80) in [(row["tokens"], row["layers"]) for row in rows if row["ms"] > 0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--fragments 100", "not 100"), ("--patterns dense", "'dense'"), ("--plot a.gif", "a.gif")],
)
def test_bad_flags_are_named(flags, words):
    assert words in error_of(run(f"bench transfer {flags}"))


def test_peers_are_given_runs_that_are_adjacent_at_both_ends():
    runs = merge(np.array([4, 5, 6, 7, 1]), np.array([0, 1, 8, 9, 10]))
    assert [each.tolist() for each in runs] == [[4, 6, 1], [0, 8, 10], [2, 2, 1]]
