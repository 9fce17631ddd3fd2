"""Real processes on Soft-RoCE: striping, write counts and dead pairs."""

from dataclasses import replace

import numpy as np
import pytest

from kvxfer import CacheSpec, KVCache, Network, Sender, SetupError, TransferError
from kvxfer.transport.rdma.nic import Nic, VerbsError
from kvxfer.transport.rdma.ports import Port
from tests.harness.endpoints import Path
from tests.transport.rdma.fabric import BLOCKS_4K, BLOCKS_16K, ONE_CABLE, Pair, cable

pytestmark = pytest.mark.rdma
# Soft-RoCE hands a packet for its own address straight back, so only crossed pairs use a cable.
CROSSED = Network(nics="rxe0,rxe1"), Network(nics="rxe1,rxe0")


def test_a_transfer_is_striped(fabric):
    pair = Pair(fabric, BLOCKS_16K, CROSSED)
    assert pair.move() == "ok"
    sent = pair.sent_by("rxe0"), pair.sent_by("rxe1")
    assert min(sent) > 0 and sum(sent) == 32 * BLOCKS_16K.block_bytes


def test_only_pairs_that_pass_the_probe_carry_data(fabric):
    pair = Pair(fabric, BLOCKS_16K, CROSSED, blocks=8)
    with cable("nomaster", "master fabric") as drop_packets:
        drop_packets()
        assert pair.move() == "ok"
        why = pair.why()
    assert "rxe0 to rxe0" in why and "rxe0 to rxe1" not in why and "rxe1 to rxe0" not in why


def test_with_no_working_pair_the_error_lists_those_tried(fabric):
    pair = Pair(fabric, BLOCKS_4K, (Network(nics="rxe0", gid_index=1), Network(nics="rxe1")))
    with cable("nomaster", "master fabric") as drop_packets:
        drop_packets()
        with pytest.raises(TransferError, match=r"^transport: .*Tried rxe0 to rxe1: .*retry"):
            pair.why()
    pair.receiver.start("Receiver", BLOCKS_4K, 4, Path("rdma"), network=Network(gid_index=0))
    with pytest.raises(TransferError, match="rxe0 to rxe1: no kind of GID in common"):
        pair.why()


def test_blocks_of_4_kib_take_few_writes(fabric):
    pair = Pair(fabric, BLOCKS_4K, ONE_CABLE, blocks=512)
    assert pair.move(shuffle=False) == "ok"
    contiguous = pair.writes()
    assert 0 < contiguous <= 2 * BLOCKS_4K.num_layers
    assert pair.move() == "ok"
    assert pair.writes() - contiguous <= 5 * BLOCKS_4K.num_layers


@pytest.mark.parametrize(("prefill", "decode"), [(4, 2), (2, 8)])
def test_head_slices_take_at_most_one_write_for_64_kib(fabric, prefill, decode):
    """The ranks that hold the first heads of one layer of Llama-70B; the others do the same."""
    spec, blocks, tokens = CacheSpec(1, 8, 128, 16, "bfloat16"), 64, 1024
    src, dst = (np.random.default_rng(seed).permutation(blocks) for seed in (0, 1))

    def first_ranks(start, size, network):
        ranks = range(size // min(prefill, decode))
        return [
            start(replace(spec, tp_size=size, tp_rank=r), blocks, network=network) for r in ranks
        ]

    senders = first_ranks(fabric.sender, prefill, ONE_CABLE[0])
    receivers = first_ranks(fabric.receiver, decode, ONE_CABLE[1])
    to = [each.address for each in receivers]
    for sender in senders:
        sender.fill(src, tokens)
        sender.send("id", to, src, tokens, timeout=60)
        sender.ready("id")
    for receiver in receivers:
        receiver.expect("id", dst, tokens, timeout=60)
    assert {each.outcome("id") for each in senders + receivers} == {"ok"}
    assert all(receiver.holds(dst, tokens) for receiver in receivers)
    for sender in senders:
        assert sender.on("id", "nbytes") / sender.metric("kvxfer_writes_total") >= 64 << 10


def limit_regions(_, size):
    Nic.max_region = property(lambda _: size, lambda *_: None)


def test_a_pool_in_several_regions_moves_with_every_network_setting(fabric):
    settings = {"mtu": 2048, "traffic_class": 104, "service_level": 3, "relaxed_ordering": False}
    networks = [replace(each, gid_index=1, ib_timeout=15, **settings) for each in ONE_CABLE]
    spec = CacheSpec(1, 1, 112, 64, "bfloat16")
    pair = Pair(fabric, spec, networks, blocks=128)
    pair.receiver.run(limit_regions, 1 << 20)
    pair.receiver.start("Receiver", spec, 128, Path("rdma"), network=networks[1])
    assert pair.move(shuffle=False) == "ok"
    assert pair.writes() == 2 + 3  # K and V, cut at the three borders in 3.5 MiB
    assert "MTU 2048" in pair.why()


def test_a_nic_proves_that_it_reads_memory_and_says_what_it_cannot_use(fabric):
    cache, nic = KVCache.allocate(BLOCKS_4K, 4), Nic(Port("rxe0", 1), Network(), {})
    nic.prove_readable(cache.memory.addresses[0], 4096, None)
    with pytest.raises(VerbsError, match="rxe0 cannot register 64 bytes"):
        nic.prove_readable(4096, 64, None)
    with pytest.raises(VerbsError, match="not supported"):  # Soft-RoCE has no dma-buf
        nic.prove_readable(4096, 64, (cache.memory.shared.fd, 0))
    nic.close()
    with pytest.raises(SetupError, match="rxe0 has no GID 9"):
        Sender(cache, "rdma", network=Network(nics="rxe0", gid_index=9))
