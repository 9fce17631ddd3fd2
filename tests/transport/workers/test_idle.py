"""The search for new layers passes idle transfers by."""

from kvxfer import CacheSpec
from kvxfer.native import _core
from tests.endpoint.faults.support import NEVER, begin, on, outcomes
from tests.harness.endpoints import Remote
from tests.transport.workers.support import settle

IDLE, BUSY, GROUP = 10_000, 10, 64
SPEC = CacheSpec(2, 1, 8, 1, "uint8")


def note_watches(end):
    make, end.watches = _core.ProgressWatch, []
    _core.ProgressWatch = lambda *args: end.watches.append(watch := make(*args)) or watch


def slots_read(end):
    return sum(watch.slots_read for watch in end.watches)


def open_idle(end, method, *to):
    for block in range(IDLE):
        getattr(end, method)(f"idle-{block}", *to, [block], 1, timeout=NEVER)


@on("shm", "tcp")  # the receiver watches the table on one, and the sender on the other
def test_a_layer_costs_one_group_of_slots_beside_10_000_idle_transfers(cluster):
    cluster.remotes += (sender := Remote()), (receiver := Remote())
    for remote, kind in (sender, "Sender"), (receiver, "Receiver"):
        remote.run(note_watches)
        remote.start(kind, SPEC, IDLE + 1, cluster.path)
    receiver.run(open_idle, "expect")
    sender.run(open_idle, "send", receiver.address)
    settle(sender, receiver, "settle", IDLE)
    before = sender.run(slots_read) + receiver.run(slots_read)
    for id in map(str, range(BUSY)):
        begin(sender, receiver, id, [IDLE], [IDLE], 1)
        sender.ready(id, [1])
        assert outcomes(id, sender, receiver) == ("ok", "ok")
    read = sender.run(slots_read) + receiver.run(slots_read) - before
    assert BUSY <= read <= (BUSY + 1) * SPEC.num_layers * GROUP
