"""Workers that cannot get their descriptors, threads or buffers."""

import resource
from pathlib import Path

import pytest

import kvxfer
from kvxfer import CacheSpec, SetupError
from kvxfer.transport import tuning
from tests.endpoint.faults import scarcity
from tests.endpoint.faults.support import SPEC, move, on, outcomes
from tests.transport.workers.support import offer

pytestmark = on("tcp")


def limit_memory(end, spare=32 << 20):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + spare if spare else -1, -1))


def limit_descriptors(end):
    scarcity.leave_free(50)


def start_too_many(end, kind, limit):
    """Return the error, and what the process held before and after."""
    tuning.WORKERS, before = 200, scarcity.held_by_process()
    limit(end)
    with pytest.raises(SetupError) as raised:
        getattr(kvxfer, kind)(end.cache, transport="tcp")
    limit_memory(end, None), scarcity.give_back()
    message = str(raised.value)
    del raised
    return message, before, scarcity.held_by_process()


@pytest.mark.parametrize("kind", ["Sender", "Receiver"])
@pytest.mark.parametrize(
    "limit", [limit_descriptors, limit_memory], ids=["descriptors", "out_of_memory"]
)
def test_workers_that_cannot_start_are_a_setup_error_and_leave_nothing(cluster, kind, limit):
    message, before, after = cluster.start(kind, SPEC, 1).run(start_too_many, kind, limit)
    assert "cannot start an endpoint's workers" in message
    assert after["descriptors"] == before["descriptors"]
    assert after["threads"] <= before["threads"] + 1  # one that was joined may still be listed


@pytest.mark.parametrize("starved", [0, 1], ids=["sender", "receiver"])
def test_a_path_that_is_out_of_memory_costs_its_channel_and_not_the_endpoint(cluster, starved):
    spec = CacheSpec(1, 1, 128, 1 << 18, "uint8")  # its bounce buffer holds a block of 64 MiB
    ends = sender, receiver = cluster.sender(spec, 1), cluster.receiver(spec, 1)
    sender.api("connect", receiver.address)
    ends[starved].run(limit_memory)
    offer(sender, receiver, "a", [0], 1)
    sender.ready("a")
    assert outcomes("a", *ends) == ("link_lost", "link_lost")
    ends[starved].run(limit_memory, None)
    move(sender, receiver, "b", [0], [0], 1)
