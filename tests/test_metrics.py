import gc
import multiprocessing
import weakref

import pytest
from prometheus_client import CollectorRegistry

from kvxfer import CacheSpec, KVCache, Receiver, metrics
from kvxfer.metrics import Metrics

SPEC = CacheSpec(1, 1, 8, 4, "uint8")


def test_the_counters_that_alerts_watch_start_at_zero():
    with Receiver(KVCache.allocate(SPEC, 1), registry=(registry := CollectorRegistry())):
        value = registry.get_sample_value
        for reason in "auth", "protocol", "mismatch", "limit":
            assert value("kvxfer_refused_peers_total", {"reason": reason}) == 0
        assert (
            value("kvxfer_transfers_total", {"direction": "received", "outcome": "checksum"}) == 0
        )
        assert value("kvxfer_reconnects_total") == 0


def test_a_refresher_is_called_until_it_is_discarded_or_dropped():
    class Owner:
        def refresh(self):
            calls.append(1)

    calls, ours, kept, dropped = [], Metrics(), Owner(), Owner()
    ours.refreshers.add(kept.refresh), ours.refreshers.add(dropped.refresh)
    list(ours.collect())
    assert len(calls) == 2
    ours.refreshers.discard(kept.refresh)
    gone = weakref.ref(dropped)
    del dropped
    gc.collect()
    list(ours.collect())
    assert gone() is None and len(calls) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_scrapes_without_its_parents_locks_or_counts():
    def scrape():
        assert registry.get_sample_value("kvxfer_reconnects_total") == 0
        assert not list(Metrics.of(registry).refreshers)

    with Receiver(KVCache.allocate(SPEC, 1), registry=(registry := CollectorRegistry())):
        ours = Metrics.of(registry)
        ours.reconnects.inc()
        child = multiprocessing.get_context("fork").Process(target=scrape)
        held = [metrics._lock, ours.stats["received"].lock, ours.refused._lock]
        for lock in held:
            lock.acquire()
        child.start()
        for lock in held:
            lock.release()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
        assert registry.get_sample_value("kvxfer_reconnects_total") == 1
