"""The arithmetic of `kvxfer bench itl`. tests/integrations/vllm/test_bench.py runs all of it."""

import pytest

from kvxfer import SetupError
from kvxfer.bench.itl.decoding import Arrival, while_all_ran
from kvxfer.bench.itl.experiment import bytes_between, summarize


def request(*times):
    return [Arrival(time, number) for number, time in enumerate(times, 1)]


def test_only_the_steps_of_the_whole_batch_count():
    kept = while_all_ran([request(0, 5, 6, 7, 9), request(5, 6, 7)])
    assert [arrival.time for arrival in kept] == [5, 6, 7]


@pytest.mark.parametrize("other", [request(3, 4), request()])
def test_requests_that_did_not_run_together_are_refused(other):
    with pytest.raises(SetupError, match="together"):
        while_all_ran([request(0, 1, 2), other])


def test_a_cache_counts_for_the_part_of_its_time_that_was_measured():
    sent = [(0, 1, 100), (1, 3, 100), (3, 4, 100), (4, 8, 100), (8, 9, 100)]
    assert bytes_between(2, 5, sent) == 50 + 100 + 25


def test_tokens_that_came_together_share_their_time():
    runs = [[Arrival(0, 1), Arrival(0.003, 4)], [Arrival(9, 1), Arrival(9.005, 2)]]
    row = summarize("way", runs, 16e6)
    assert (row.mean_ms, row.p50_ms, row.gb_per_s) == pytest.approx((2, 1, 2))
