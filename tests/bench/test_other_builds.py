"""`scripts/bench-with` measures another build's library, and no part of ours."""

import sys

import pytest

from tests.compatibility.released import FIRST, ROOT, planted, tree
from tests.daemon.processes import report, run

PYTHON = {"PYTHON": sys.executable}


def bench_with(folder):
    return {"command": [ROOT / "scripts/bench-with", folder], "env": PYTHON}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "line",
    [
        "overtake --transport shm --tokens 300 --runs 1",
        "latency --requests 20 --idle 200 --beside none",
    ],
)
def test_the_first_release_runs_todays_benchmarks(line):
    rows = report(line, **bench_with(tree(FIRST)))["rows"]
    assert rows and all(row["verified"] for row in rows)


@pytest.mark.parametrize("release", [None, pytest.param(FIRST, marks=pytest.mark.slow)])
def test_the_endpoints_run_the_library_in_the_folder(release, tmp_path):
    marked = planted(tree(release) if release else ROOT, tmp_path, "as asked", "as planted")
    found = report("prompt --transport tcp --tokens 16 --runs 1", **bench_with(marked))
    assert "as planted" in found["why"]


def test_a_folder_without_a_build_is_refused(tmp_path):
    done = run("latency", **bench_with(tmp_path))
    assert done.returncode == 2 and "is not a built checkout" in done.stderr
