"""On Soft-RoCE: the NICs and GIDs that pods, rails and InfiniBand leave an endpoint with."""

import gc
from dataclasses import replace

import pytest

from kvxfer import Network, SetupError, TransferError
from kvxfer.transport.rdma.library import pyverbs
from kvxfer.transport.rdma.ports import Port
from tests.harness.endpoints import Path, until
from tests.transport.rdma.fabric import (
    BLOCKS_4K,
    BLOCKS_16K,
    ONE_CABLE,
    Pair,
    Topology,
    cable,
    ip,
    play_gpu,
    small_rings,
    stand_in,
    two_rails,
)

pytestmark = pytest.mark.rdma
PKEY_INDEX = 1 << 4  # of a queue pair's attributes


def test_a_pod_uses_the_nearest_nic_that_it_can_open(fabric, tmp_path):
    host = Topology(tmp_path, near=["rxe1"], far=["rxe0"])
    pod = host.setup, (play_gpu,), (stand_in, "refused", "rxe1")
    pair = Pair(fabric, BLOCKS_16K, (small_rings(), ONE_CABLE[1]), 4, setups=(pod, ()))
    assert pair.move() == "ok"
    assert "rxe0 to rxe1" in pair.why()


def test_a_further_nic_stands_in_while_the_nearest_is_down_or_cut_off(fabric, tmp_path):
    with two_rails(fabric) as (_, both):
        host = Topology(tmp_path, near=["rxe2"], far=["rxe3"])
        with cable("down", "up", 2) as pull:
            pull()
            setups = [host.setup, (play_gpu,)], ()
            pair = Pair(fabric, BLOCKS_16K, (small_rings(), both), 8, setups=setups)
            assert pair.move() == "ok"
            assert pair.sent_by("rxe3") and not pair.sent_by("rxe2")
        until(lambda: "rxe2" in (why := pair.why()) and "rxe3" not in why)

        with cable("nomaster", "master rail0", 2) as drop_packets:
            before = pair.sender.metric("kvxfer_bytes_total")
            assert pair.move(midway=lambda: (pair.await_bytes(before + 1), drop_packets())) == "ok"
            assert "rxe3 to rxe5" in pair.why() and "rxe2" not in pair.why()
        assert pair.sender.metric("kvxfer_bytes_total") == 2 * before
        assert not pair.sender.metric("kvxfer_reconnects_total")


@pytest.mark.parametrize("harm", [("down", "up"), ("nomaster", "master fabric")], ids="-".join)
def test_a_link_that_began_on_tcp_takes_up_rdma(fabric, tmp_path, harm):
    folders = tmp_path / "a", tmp_path / "b"  # as on two hosts, `auto` has only rdma and tcp
    for folder in folders:
        folder.mkdir()
    networks = [replace(n, socket_dir=f) for n, f in zip(ONE_CABLE, folders, strict=True)]
    with cable(*harm) as do_harm:
        do_harm()
        pair = Pair(fabric, BLOCKS_4K, networks, 4, path=Path("auto"))
        assert pair.move() == "ok"
        assert pair.sender.on("0", "transport") == "tcp"
    until(lambda: "rxe0 to rxe1 (" in pair.why())
    assert pair.move() == "ok"
    assert pair.sender.on("1", "transport") == "rdma"


def test_a_neighbouring_pods_gid_is_never_chosen(fabric):
    """Its interface has the name of ours, as pods' do, and its GID comes first in the table."""
    port = Port("rxe0", 1)

    def table():
        found = (gid for index in range(16) for gid in port.gids(index))
        return [str(gid.address.ipv4_mapped) for gid in found if gid.kind == "RoCE v2 IPv4"]

    ip("netns add neighbour", "address delete 192.0.2.1/24 dev nic0")
    try:
        until(lambda: not table())
        ip("link add link nic0 name net1 netns neighbour type macvlan mode bridge")
        steps = "link set net1 name nic0", "link set nic0 up", "address add 192.0.2.50/24 dev nic0"
        ip(*steps, namespace="neighbour")
        until(table)
        ip("address add 192.0.2.1/24 dev nic0")
        until(lambda: table() == ["192.0.2.50", "192.0.2.1"])
        assert str(port.gids()[0].address.ipv4_mapped) == "192.0.2.1"
        pair = Pair(fabric, BLOCKS_4K, ONE_CABLE, 4)
        assert pair.move() == "ok" and "RoCE v2 IPv4" in pair.why()
    finally:
        ip("netns delete neighbour", "address replace 192.0.2.1/24 dev nic0")
        until(lambda: table() == ["192.0.2.1"])


def as_infiniband(tmp_path):
    hosts = []
    for name in ("rxe0", "rxe1"):
        hosts.append(host := Topology(tmp_path / name, near=[name]))
        gid = Port(name, 1).gids()[0]
        host.replace(name, "link_layer", {"": "InfiniBand"})
        host.replace(name, "gids", {str(gid.number): gid.address.exploded})
        host.replace(name, "pkeys", {"0": "0xffff", "1": "0x0001", "2": "0x8001"})
    return hosts


def test_a_port_that_requires_a_grh_gets_one_from_both_sides(fabric, tmp_path):
    """Soft-RoCE needs one, so nothing connects while both sides' ports deny that."""
    setups = [[host.setup, (stand_in, "needs_no_grh", 1)] for host in as_infiniband(tmp_path)]
    pair = Pair(fabric, BLOCKS_4K, ONE_CABLE, 4, setups=setups)
    with pytest.raises(TransferError, match="cannot resolve the peer's address"):
        pair.why()
    pair.receiver.run(stand_in, "needs_no_grh", 0)
    assert pair.move() == "ok"
    assert "(InfiniBand," in pair.why()


def pkey_indices(_):
    queues = (each for each in gc.get_objects() if isinstance(each, pyverbs().QP))
    return {queue.query(PKEY_INDEX)[0].pkey_index for queue in queues}


def test_queue_pairs_join_the_named_partition_as_full_members(fabric, tmp_path):
    setups = [[host.setup] for host in as_infiniband(tmp_path)]
    networks = [replace(each, partition_key=1) for each in ONE_CABLE]
    pair = Pair(fabric, BLOCKS_4K, networks, 4, setups=setups)
    assert pair.move() == "ok"
    assert pair.sender.run(pkey_indices) == pair.receiver.run(pkey_indices) == {2}
    other = Network(nics="rxe0", partition_key=0x8002)
    with pytest.raises(SetupError, match="rxe0 is not in partition 0x8002"):
        pair.sender.start("Sender", BLOCKS_4K, 4, fabric.path, network=other)
