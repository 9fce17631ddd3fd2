"""What a dead peer or a finished request held is given back, with no further traffic."""

import os
import re
import subprocess

from kvxfer import CacheSpec, Network
from tests.endpoint.faults.support import (
    EMULATED,
    PROMISED,
    SPEC,
    WITHOUT_GPU,
    begin,
    finished_ids,
    move,
    on,
    outcomes,
    resources,
    timed,
)
from tests.harness.endpoints import until


@WITHOUT_GPU
def test_a_cancel_whose_sender_dies_before_answering_frees_its_blocks_and_ends_once(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC, 8)
    begin(sender, receiver, "a", range(5), range(5), 80)
    sender.freeze()
    receiver.on("a", "cancel")
    sender.kill()
    outcome, seconds = timed(receiver.outcome, "a")
    assert outcome == "cancelled" and seconds < PROMISED
    until(lambda: not receiver.metric("kvxfer_peers"))
    assert receiver.run(finished_ids) == ["a"] and receiver.metric("kvxfer_transfers_total") == 1
    receiver.expect("b", range(8), 128)  # raises if a block is still reserved


def queue_pairs():
    command = ["rdma", "resource", "show", "qp"]
    return subprocess.check_output(command, text=True).count("type RC") if EMULATED else 0


@WITHOUT_GPU
def test_a_dead_senders_mappings_descriptors_threads_and_queue_pairs_are_freed(cluster):
    receiver = cluster.receiver(SPEC)
    baseline = receiver.run(resources), queue_pairs()
    mapped = cluster.path.transport == "shm" and not cluster.path.private
    for round in range(2 if EMULATED else 5):
        sender = cluster.sender(SPEC, (256 << 20) // SPEC.block_bytes if mapped else 32)
        begin(sender, receiver, str(round))
        held = receiver.run(resources)
        assert held["channels"] == held["peers"] == 1
        assert held["mappings"] or cluster.path.transport != "shm"
        assert queue_pairs() > baseline[1] or not EMULATED
        sender.kill()
        until(lambda: (receiver.run(resources), queue_pairs()) == baseline)


@WITHOUT_GPU
def test_a_sender_frees_what_it_held_for_a_dead_receiver(cluster):
    sender = cluster.sender(SPEC, listen="127.0.0.1:0")  # so that ZMQ's own threads have started
    baseline = sender.run(resources)
    for round in range(2):
        receiver = cluster.receiver(SPEC)
        begin(sender, receiver, str(round))
        assert sender.run(resources) != baseline
        receiver.kill()
        until(lambda: sender.run(resources) == baseline)


@on("shm", "shm-ring")
def test_killed_processes_leave_no_segment_or_socket_behind(cluster, tmp_path):
    network, blocks = Network(socket_dir=str(tmp_path)), (8 << 20) // SPEC.block_bytes
    for round in range(5):
        ends = [kind(SPEC, blocks, network=network) for kind in (cluster.sender, cluster.receiver)]
        begin(*ends, str(round))
        for end in ends:
            with open(f"/proc/{end.process.pid}/maps") as maps:
                shared = [line for line in maps if line.split()[1].endswith("s")]
            # Memory with no name goes with its last user.
            named = [line for line in shared if not re.search(r"deleted|anon_inode|gconv", line)]
            assert shared and not named
            end.kill()
        assert os.listdir(tmp_path) == []


@on("shm-ring")
def test_the_ring_serves_many_requests_and_one_far_larger_than_itself_without_growing(cluster):
    spec = CacheSpec(2, 8, 128, 256, "uint8")  # 1 MiB a block; the ring has 2
    sender, receiver = cluster.sender(spec, 10), cluster.receiver(spec, 10)
    move(sender, receiver, "prefix", [0, 1], [0, 1], 300)
    before = sender.run(resources), receiver.run(resources)
    for id in map(str, range(60)):
        receiver.expect(id, [0, 1], 300, skip_tokens=256)
        sender.send(id, receiver.address, [0, 1], 300)
        sender.ready(id)
        assert outcomes(id, sender, receiver) == ("ok", "ok")
    move(sender, receiver, "large", range(10), range(10), 2560, seed=1)
    assert (sender.run(resources), receiver.run(resources)) == before
