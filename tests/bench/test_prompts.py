"""The benchmarks of whole prompts and of idle transfers. No test judges a speed."""

import pytest

from tests.daemon.processes import error_of, patched, report, run


def test_a_prompt_is_timed_idle_and_busy_at_each_length():
    found = report("bench prompt --transport shm --tokens 16,40 --runs 2")
    ways = [(row["tokens"], row["programs"]) for row in found["rows"]]
    assert ways == [(16, "idle"), (16, "busy"), (40, "idle"), (40, "busy")]
    for row in found["rows"]:
        assert row["verified"] and 0 < row["least_ms"] <= row["ms"] <= row["most_ms"]
        assert row["gb_per_s"] * row["ms"] * 1e6 == pytest.approx(row["tokens"] * 128 * 1024)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_short_prompt_is_timed_behind_a_long_one(transport):
    (row,) = report(f"bench overtake --transport {transport} --tokens 300 --runs 1")["rows"]
    assert row["verified"] and row["tokens"] == 300
    assert row["short_share"] == pytest.approx(row["short_ms"] / row["long_ms"])
    assert row["long_ms"] == pytest.approx(row["alone_ms"] * (1 + row["slowdown_percent"] / 100))


def test_small_requests_are_timed_beside_idle_transfers():
    rows = report("bench latency --requests 20 --idle 200 --beside none")["rows"]
    assert [(row["idle"], row["samples"], row["verified"]) for row in rows] == [
        (0, 20, True),
        (200, 20, True),
    ]


@pytest.mark.parametrize("command", ["prompt", "overtake"])
def test_a_prompt_that_never_arrived_fails_the_benchmark(command):
    spoil = """
from kvxfer.bench.transfer.pair import Pair
timed = Pair.time_prompts

def time_and_poison(pair, lengths, *arguments, **options):
    spent, _ = timed(pair, lengths, *arguments, **options)
    pair.both("draw", lengths)
    return spent, pair.destination.call("check_drawn") is None

Pair.time_prompts = time_and_poison
"""
    done = run(f"bench {command} --tokens 16 --runs 1", command=patched(spoil))
    assert done.returncode == 1 and "some data arrived wrong" in done.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("prompt --tokens 128,0", "'128,0'"),
        ("latency --idle 5 --to 127.0.0.1:1", "--idle and --to"),
    ],
)
def test_bad_flags_are_named(line, words):
    assert words in error_of(run(f"bench {line}"))
