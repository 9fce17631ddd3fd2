"""On Soft-RoCE: a channel that outlives its queue pairs and its NICs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvxfer import SetupError
from kvxfer.api.view import endpoint_of
from kvxfer.native._core import Span
from kvxfer.transport.rdma import wiring
from tests.harness.endpoints import until
from tests.transport.rdma.fabric import (
    BLOCKS_4K,
    BLOCKS_16K,
    ONE_CABLE,
    Pair,
    Topology,
    cable,
    disown,
    ip,
    play_gpu,
    small_rings,
    two_rails,
)

pytestmark = pytest.mark.rdma


def carried(end, address):
    return [
        counters.nbytes for _, counters in endpoint_of(end.end).channel_to(address).upkeep.carried()
    ]


def test_each_of_several_queue_pairs_on_a_nic_carries_a_share(fabric):
    pair = Pair(fabric, BLOCKS_16K, (ONE_CABLE[0], replace(ONE_CABLE[1], queue_pairs=3)), 64)
    assert pair.move() == "ok"
    assert "rxe0 to rxe1 (RoCE v2 IPv4, MTU 4096, 3 queue pairs)" in pair.why()
    shares = pair.sender.run(carried, pair.receiver.address)
    assert len(shares) == 3 and all(shares) and sum(shares) == 64 * BLOCKS_16K.block_bytes


def posted_bytes(_):
    """With those that went into a dead cable, but not the NIC's own retries of them."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "stand_in_posted_bytes").value


@pytest.mark.timeout(400)
def test_a_rail_that_is_pulled_ten_times_under_load_fails_no_transfer(fabric):
    with two_rails(fabric) as networks, ThreadPoolExecutor(1) as loader:
        pair, stop = Pair(fabric, BLOCKS_16K, networks, 64), False
        seen = {"moves": 0, "why": ""}

        def load():
            while not stop:
                assert pair.move() == "ok"
                seen.update(moves=seen["moves"] + 1, why=pair.why())

        def wait_for(condition):
            until(lambda: loading.done() or condition())
            assert not loading.done(), loading.result()

        loading = loader.submit(load)
        try:
            for _ in range(10):
                wait_for(lambda: seen["why"].count("2 queue pairs") == 2)
                with cable("down", "up", 3) as pull:
                    pull()
                    wait_for(lambda: "rxe3" not in seen["why"])
            wait_for(lambda: seen["moves"] >= 40)  # so that a slow host has as much to compare with
        finally:
            stop = True
        loading.result()
        payload = seen["moves"] * 64 * BLOCKS_16K.block_bytes
        ratio = pair.sender.run(posted_bytes) / payload
        print(f"{seen['moves']} transfers; {ratio:.3f} times their bytes were sent")
        assert pair.sender.metric("kvxfer_bytes_total") == payload
        assert 1 < ratio < 1.2


@pytest.mark.parametrize("spec", [BLOCKS_16K, replace(BLOCKS_4K, num_layers=4)], ids=["16k", "4k"])
def test_one_transfer_outlives_three_losses_and_no_slice_arrives_twice(fabric, spec):
    with two_rails(fabric) as networks:
        pair = Pair(fabric, spec, networks, 10240 // spec.block_size, checksum=True)
        request, layer_bytes = pair.start(), pair.blocks * spec.block_bytes // 4
        for layer, number in enumerate((3, 2, 5), 1):
            pair.await_bytes(layer * layer_bytes)
            until(lambda: pair.why().count("2 queue pairs") == 2)
            with cable("nomaster", f"master rail{number % 2}", number) as drop_packets:
                drop_packets()
                pair.sender.ready(request.id, [layer])
                pair.await_bytes((layer + 1) * layer_bytes)
        assert pair.finish(request) == "ok"
        assert pair.sender.metric("kvxfer_nic_errors_total") >= 3
        for end in pair.sender, pair.receiver:
            assert end.metric("kvxfer_bytes_total") == 4 * layer_bytes


def test_a_rail_whose_switch_drops_full_packets_is_left_out(fabric):
    with two_rails(fabric) as networks:
        ip("link set port5 mtu 1500")
        pair = Pair(fabric, BLOCKS_16K, networks, 16)
        assert pair.move() == "ok"
        assert "rxe2 to rxe4" in pair.why() and "rxe3" not in pair.why()
        assert not pair.sender.metric("kvxfer_nic_errors_total")


def give_wrong_keys(_):
    lane = wiring._lane

    def wrong(path, bounce):
        path.registration = path.registration._replace(
            spans=[Span(s.address, s.size, s.iova, s.key ^ 1) for s in path.registration.spans]
        )
        return lane(path, bounce)

    wiring._lane = wrong


def test_a_transfer_fails_if_queue_pairs_pass_their_probe_and_deliver_nothing(fabric):
    pair = Pair(fabric, BLOCKS_16K, ONE_CABLE, 4, setups=((), [(give_wrong_keys,)]))
    assert pair.move() == "link_lost"


def refuse_buffers(end, refusing):
    """As at the memlock limit. Returns how often that has happened."""

    def refuse(*_):
        end.refusals += 1
        raise SetupError("cannot register a bounce buffer")

    end.refusals = getattr(end, "refusals", 0)
    end.bounce = getattr(end, "bounce", wiring.Wiring._bounce)
    wiring.Wiring._bounce = refuse if refusing else end.bounce
    return end.refusals


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_a_search_that_fails_leaves_the_working_paths_alone(fabric, side):
    with two_rails(fabric) as networks:
        with cable("down", "up", 3) as pull:
            pull()
            pair = Pair(fabric, BLOCKS_16K, networks, 16)
            assert pair.move() == "ok"
            (end := (pair.sender, pair.receiver)[side]).run(refuse_buffers, True)
        until(lambda: end.run(refuse_buffers, True))
        assert pair.move() == "ok" and "rxe3" not in pair.why()
        end.run(refuse_buffers, False)
        until(lambda: "rxe3" in pair.why())
        assert pair.move() == "ok"
        assert not pair.sender.metric("kvxfer_reconnects_total")


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_a_reset_costs_that_nic_alone_until_it_is_back(fabric, tmp_path, side):
    with two_rails(fabric) as networks:
        number = 3 + 2 * side
        name, host = f"rxe{number}", Topology(tmp_path, near=[f"rxe{number - 1}", f"rxe{number}"])
        setups = [[host.setup] * (each == side) for each in (0, 1)]
        pair = Pair(fabric, BLOCKS_16K, networks, 64, setups=setups)
        end = (pair.sender, pair.receiver)[side]
        assert pair.move() == "ok"
        with cable("down", "up", number) as silence:

            def reset():
                end.run(disown, name)
                silence()
                host.remove(name)

            assert pair.move(midway=reset) == "ok"
            until(lambda: pair.move() == "ok" and name not in pair.why())
            assert end.api("healthy")
        before = pair.sent_by("rxe3")
        host.add(name)
        until(lambda: name in pair.why())
        assert pair.move() == "ok" and pair.sent_by("rxe3") > before
        end.close()


def test_a_nic_that_cannot_reach_gpu_memory_stages_alone(fabric):
    with two_rails(fabric) as networks:
        networks = [small_rings(nics=each.nics) for each in networks]
        setups = [(play_gpu,)], [(play_gpu, ["rxe5"])]
        pair = Pair(fabric, BLOCKS_16K, networks, 128, setups=setups)
        assert pair.move() == "ok"
        assert "receiver's GPU memory: peermem, the receiver's GPU memory: staged" in pair.why()
        assert pair.sent_by("rxe2") and pair.sent_by("rxe3")
        for mode in "direct", "packed":
            assert pair.receiver.metric("kvxfer_fragments_total", mode=mode)


@pytest.mark.parametrize(("sender", "receiver"), [(32, 32), (32, 0), (0, 16)])
def test_small_fragments_move_between_rings_and_host_buffers(fabric, sender, receiver):
    networks = [
        replace(each, gpu_packing_mib=size)
        for each, size in zip(ONE_CABLE, (sender, receiver), strict=True)
    ]
    pair = Pair(fabric, BLOCKS_4K, networks, 1536, setups=[[(play_gpu,)]] * 2)
    assert pair.move() == "ok"
    assert not pair.sender.metric("kvxfer_fragments_total", mode="direct")
    for end, size in (pair.sender, sender), (pair.receiver, receiver):
        why = end.api("status")["peers"][0]["why"]
        assert ("pack in host memory" in why) == (size < 32)
