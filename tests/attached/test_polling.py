"""A daemon's control thread stays awake for a moment, and no longer."""

from types import SimpleNamespace

from kvxfer.control.reactor import Reactor
from kvxfer.daemon import polling
from kvxfer.util.latch import Latch
from tests.harness.endpoints import PATIENCE, until


def test_it_polls_until_its_time_is_up_and_does_other_work_meanwhile(monkeypatch):
    clock, rounds, crashes = SimpleNamespace(now=1), [], []
    monkeypatch.setattr(polling, "POLL_NS", 10)
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic_ns=lambda: clock.now))
    monkeypatch.setattr(polling, "os", SimpleNamespace(sched_yield=lambda: rounds.append(None)))
    reactor = Reactor(crashes.append)
    poller = polling.Polling(reactor)

    def other_work():
        reactor.soon((done := Latch()).set)
        assert done.wait(PATIENCE)

    try:
        for _ in range(2):
            reactor.run(poller.renew)
            until(lambda: len(rounds) > 100)
            other_work()
            clock.now += 10
            until(lambda: not poller._until)
            rounds.clear()
            other_work()
            assert not rounds
    finally:
        reactor.stop(lambda: None)
        reactor.join()
    assert not crashes
