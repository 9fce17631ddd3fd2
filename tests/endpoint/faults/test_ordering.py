"""Nothing is written before the receiver's own work is over, and nothing is done too early."""

import time

from kvxfer import CacheSpec
from kvxfer.endpoint.arguments import expect_request
from tests.endpoint.faults.support import DST, NEVER, SECOND, SRC, TOKENS, WITHOUT_GPU, on, outcomes
from tests.harness import pools
from tests.harness.endpoints import until


def expect_behind_a_busy_stream(end, id):
    pool = end.cache.memory.placement
    request = expect_request(pool, id, DST, TOKENS, 0, NEVER, None, None)
    end.transfers[id] = end.end._endpoint.expect(request, gated=True)


def clear_and_pass_the_gate(end, id):
    end.poison()
    end.end._endpoint.open_gate(end.transfers[id])


@WITHOUT_GPU
def test_the_sender_gets_access_only_after_the_receivers_event(pair):
    sender, receiver = pair
    sender.fill(SRC, TOKENS)
    sender.send("a", receiver.address, SRC, TOKENS)
    sender.ready("a")
    until(lambda: receiver.api("offers"))
    receiver.run(expect_behind_a_busy_stream, "a")
    time.sleep(0.15 * SECOND)
    assert receiver.holds_only()
    receiver.run(clear_and_pass_the_gate, "a")
    assert outcomes("a", sender, receiver) == ("ok", "ok") and receiver.holds_only((DST, TOKENS))


def bytes_of(end, blocks):
    with pools.on_host(end.cache.memory) as host:
        return [host.array(0, part)[list(blocks)].tobytes() for part in "kv"]


def copy_the_blocks_when_done(end, id, blocks):
    end.copies = getattr(end, "copies", {})
    end.transfers[id].add_done_callback(lambda _: end.copies.update({id: bytes_of(end, blocks)}))


def the_copy_holds(end, id, blocks, *rest):
    return until(lambda: end.copies.get(id)) == bytes_of(end, blocks) and end.holds(blocks, *rest)


@on("shm", "shm-ring", "tcp", "rdma", "cuda-ipc")
def test_nothing_is_done_while_the_receiver_is_paused_and_all_is_there_when_it_is(cluster):
    spec = CacheSpec(1, 4, 1024, 1, "uint8")  # 8 KiB a token
    requests = {"small": ([0], 1), "large": (range(1, 1537), 1536), "last": ([1537], 1)}
    sender, receiver = cluster.sender(spec, 1538), cluster.receiver(spec, 1538)
    for seed, (id, request) in enumerate(requests.items()):
        sender.fill(*request, seed)
        receiver.expect(id, *request, timeout=NEVER)
        receiver.run(copy_the_blocks_when_done, id, request[0])
        sender.send(id, receiver.address, *request, timeout=NEVER)
    until(lambda: [t["state"] for t in sender.api("status")["transfers"]] == ["moving"] * 3)
    receiver.freeze()
    for id in requests:
        sender.ready(id)
    time.sleep(0.5)
    assert not any(sender.on(id, "done") for id in requests)
    receiver.thaw()
    for seed, (id, request) in enumerate(requests.items()):
        assert outcomes(id, sender, receiver) == ("ok", "ok")
        assert receiver.run(the_copy_holds, id, *request, seed)
