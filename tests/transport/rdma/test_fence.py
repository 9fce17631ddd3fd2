"""On Soft-RoCE: a transfer ends only once no NIC can write its blocks, or has a write in hiding."""

import errno
import os
import re
from dataclasses import replace

import pytest

from kvxfer import Network, SetupError
from kvxfer.transport.rdma.nic import Nic
from kvxfer.transport.rdma.ports import Port
from tests.harness.endpoints import Path, until
from tests.transport.rdma.fabric import (
    BLOCKS_16K,
    ONE_CABLE,
    Pair,
    Topology,
    disown,
    play_gpu,
    small_rings,
    stand_in,
)

pytestmark = pytest.mark.rdma
ON_GPUS = small_rings(nics="rxe0"), small_rings(nics="rxe1")


def cancel_with_a_frozen_sender(pair):
    request = pair.start()
    pair.await_bytes()
    pair.sender.freeze()
    pair.receiver.on(request.id, "cancel")
    return request


def test_a_transfer_stays_open_while_its_queue_pair_cannot_be_destroyed(fabric):
    pair = Pair(fabric, BLOCKS_16K, [replace(each, peer_timeout=60) for each in ONE_CABLE], 4)
    assert pair.move() == "ok"
    pair.receiver.run(stand_in, "destroy_errno", errno.EBUSY)
    request = cancel_with_a_frozen_sender(pair)
    until(lambda: not pair.receiver.api("healthy"))
    (problem,) = pair.receiver.api("status")["problems"]
    assert re.match(r"cannot destroy queue pair \d+ of rxe1: Device or resource busy", problem)
    assert not pair.receiver.on(request.id, "done")

    pair.receiver.run(stand_in, "destroy_errno", 0)
    assert pair.receiver.outcome(request.id) == "cancelled"
    assert pair.receiver.api("healthy") and not pair.receiver.api("status")["problems"]
    pair.sender.thaw()
    assert pair.sender.outcome(request.id) == "cancelled"
    until(lambda: pair.move() == "ok")


def test_a_device_counts_as_fenced_once_it_is_unregistered_and_not_before(fabric, tmp_path):
    host = Topology(tmp_path, near=["rxe1"])
    pair = Pair(fabric, BLOCKS_16K, ONE_CABLE, 4, setups=((), [host.setup]))
    assert pair.move() == "ok"
    request = cancel_with_a_frozen_sender(pair)
    pair.receiver.run(disown, "rxe1")
    until(lambda: not pair.receiver.api("healthy"))
    assert not pair.receiver.on(request.id, "done")
    host.remove("rxe1")
    assert pair.receiver.outcome(request.id) == "cancelled"
    assert pair.receiver.api("healthy")
    pair.receiver.close()


def note_the_end(end, id):
    end.gpu_log.clear()
    end.transfers[id].add_done_callback(lambda _: end.gpu_log.append("done"))


def gpu_log(end):
    return end.gpu_log


def test_writes_are_flushed_after_the_cut_and_before_the_transfer_ends(fabric):
    pair = Pair(fabric, BLOCKS_16K, ON_GPUS, 4, setups=[[(play_gpu,)]] * 2)
    request = pair.start()
    pair.await_bytes()
    pair.sender.freeze()
    pair.receiver.run(note_the_end, request.id)
    pair.receiver.on(request.id, "cancel")
    until(lambda: "done" in pair.receiver.run(gpu_log))
    assert pair.receiver.run(gpu_log) == ["destroyed", "flushed"] * 2 + ["done"]


def test_a_gpu_whose_writes_cannot_be_flushed_is_staged(fabric):
    pair = Pair(fabric, BLOCKS_16K, ON_GPUS, 4, setups=[[(play_gpu, (), False)]] * 2)
    assert pair.move() == "ok"
    assert "sender's GPU memory: peermem, the receiver's GPU memory: staged" in pair.why()
    assert not pair.receiver.metric("kvxfer_fragments_total", mode="direct")
    named = replace(ON_GPUS[1], gpu_memory="peermem")
    with pytest.raises(SetupError, match=r"cannot flush them\. gpu_memory=staged"):
        pair.receiver.start("Receiver", BLOCKS_16K, 4, fabric.path, network=named)


def child_has_pool(end):
    address = end.cache.memory.addresses[0]
    if not (child := os.fork()):
        with open("/proc/self/maps") as maps:
            ranges = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in maps]
        os._exit(any(start <= address < stop for start, stop in ranges))
    return bool(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("old_kernel", [True, False])
def test_registered_memory_is_kept_from_a_forked_child_only_where_that_is_needed(
    fabric, old_kernel
):
    setups = [[(stand_in, "no_copy_on_fork", old_kernel)]] * 2
    pair = Pair(fabric, BLOCKS_16K, ONE_CABLE, 4, setups=setups, path=Path("rdma", private=True))
    assert pair.move() == "ok"
    assert pair.receiver.run(child_has_pool) != old_kernel
    assert pair.move() == "ok"


def register_as_another_library(end):
    stand_in(end, "no_copy_on_fork", 1)
    end.other = Nic(Port("rxe0", 1), Network(), {})
    end.region = end.other._verbs.MR(end.other._pd, 64, 1)


def test_an_old_kernel_is_refused_when_it_is_too_late_to_protect_memory(fabric):
    with pytest.raises(SetupError, match="RDMAV_FORK_SAFE=1"):
        Pair(fabric, BLOCKS_16K, ONE_CABLE, 4, setups=[[(register_as_another_library,)], ()])
