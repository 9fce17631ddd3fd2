"""What the measured times say of the next fetch."""

import pytest

from kvxfer.prefixes.rates import MEMORY_SECONDS, ComputeRate, FetchTimes


def test_neither_a_stall_nor_short_steps_decide_the_rate_of_computing():
    rate = ComputeRate()
    for step in [(2000, 30.0), (2000, 0.05), (2000, 0.05), *[(20, 0.01)] * 20]:
        rate.add(*step)
    assert rate.seconds_per_token == pytest.approx(0.05 / 2000)


def test_one_slow_fetch_proves_nothing_and_two_are_forgotten_in_time():
    times = FetchTimes()
    times.succeeded(1000, 2.0, now=0)
    assert times.at_least(1000, now=0) == 0
    times.succeeded(1000, 1.0, now=0)
    assert [times.at_least(count, now=1) for count in (100, 1000, 8000)] == [0.1, 1, 1]
    assert times.at_least(1000, now=MEMORY_SECONDS) == 0


def test_each_size_goes_by_the_nearest_that_was_measured():
    times = FetchTimes()
    for tokens, seconds in [(32, 0.01), (8192, 3.0)] * 2:
        times.succeeded(tokens, seconds, now=0)
    assert [times.at_least(count, now=0) for count in (64, 4096)] == [0.01, 1.5]


def test_a_peer_rests_longer_after_each_failure_until_it_succeeds():
    times, rests = FetchTimes(), []
    for _ in range(7):
        now = max(times.rests_until, 0)
        times.failed(now), times.failed(now + 0.1)
        rests.append(times.rests_until - now)
    assert rests == [2, 4, 8, 16, 32, 60, 60]
    times.succeeded(1, 1, now=1000), times.failed(1000)
    assert times.rests_until == 1002
    times.failed(2000, for_good=True)
    assert times.rests_until == 2060
