"""Which GIDs, ports and pairs are used, and what is believed of a peer."""

import itertools

import pytest

from kvxfer import SetupError
from kvxfer.native._core import Span
from kvxfer.transport.rdma import gids
from kvxfer.transport.rdma.nic_info import NicInfo, check_cover
from kvxfer.transport.rdma.pairing import choose_pairs, nearest, worth_trying
from kvxfer.transport.rdma.ports import check_active
from tests.transport.rdma.fakes import V1, V2

TABLE = {
    0: ("fe80::1", V1),
    1: ("fe80::1", V2),
    2: ("::ffff:10.0.0.1", V1),
    3: ("::", V1),
    5: ("::ffff:10.0.0.1", V2),
}


@pytest.mark.parametrize(
    ("table", "layer", "index", "why"),
    [
        (TABLE, "Ethernet", 5, "GID 5 (10.0.0.1, RoCE v2 IPv4): routable"),
        ({1: ("fe80::1", V2), 3: ("fd00::1", V2)}, "Ethernet", 3, "no such IPv4 GID"),
        ({1: ("::ffff:169.254.0.1", V2), 3: ("fd00::1", V2)}, "Ethernet", 3, "routable"),
        ({1: ("fe80::1", V2), 77: ("::ffff:10.0.0.1", V2)}, "Ethernet", 77, "routable"),
        ({0: ("fe80::1", V1), 1: ("fe80::1", V2)}, "Ethernet", 1, "no routable GID"),
        ({0: ("fe80::1", V1), 1: ("fe80::", V1)}, "InfiniBand", 0, "the port's own"),
    ],
)
def test_the_best_gid_is_chosen_with_its_reason(sysfs, table, layer, index, why):
    port = sysfs.nic("mlx5_0", table, layer=layer)
    assert port.gids()[0].number == index
    assert why in port.describe_gid()


def test_a_set_gid_index_wins_unless_it_is_empty(sysfs):
    port = sysfs.nic("mlx5_0", TABLE)
    assert [gid.number for gid in port.gids(2)] == [2]
    assert "set by gid_index" in port.describe_gid(2)
    assert (port.gids(3), port.describe_gid(3)) == ([], "no GID 3")


def test_both_endpoints_settle_on_one_family(sysfs):
    both = sysfs.nic("a", {1: ("::ffff:10.0.0.1", V2), 3: ("fd00::1", V2)}).gids()
    six = sysfs.nic("b", {2: ("fd00::2", V2)}).gids()
    assert gids.match(both, six) == (both[1], six[0]) == gids.match(six, both)[::-1]
    assert gids.match(both[:1], six) is None


def test_only_gids_of_this_network_namespace_are_offered(sysfs):
    table = {
        0: ("fe80::a8bb:ccff:fedd:eeff", V2),
        1: ("::ffff:10.0.0.7", V2),
        90: ("::ffff:10.0.0.8", V2),
    }
    port = sysfs.nic("mlx5_0", table)
    sysfs.addresses = {"mlx5_0": ["aa:bb:cc:dd:ee:ff", "10.0.0.8"], "other": ["10.0.0.7"]}
    assert [gid.number for gid in port.gids()] == [90, 0]
    sysfs.addresses = {}
    assert "no GID in this network namespace" in port.describe_gid()
    assert [gid.number for gid in port.gids(1)] == [1]


def test_a_search_tries_only_pairs_that_could_improve_on_those_in_use():
    distances = [0, 0, 2], [0, 0]
    assert len(worth_trying(distances, [])) == 6
    assert worth_trying(distances, [(0, 0), (1, 1)]) == []
    assert worth_trying(distances, [(0, 0), (0, 1)]) == [(1, 0), (1, 1)]
    assert worth_trying(distances, [(2, 0), (2, 1)]) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert nearest(([0, 3], [3, 0]), [(0, 0), (1, 1), (1, 0)]) == [(0, 0), (1, 1)]


def test_no_usable_port_is_an_error_that_names_what_there_is(sysfs):
    with pytest.raises(SetupError, match="no RDMA device"):
        check_active(())
    sysfs.nic("mlx5_0")
    sysfs.nic("mlx5_0", port=2, up=False)
    with pytest.raises(SetupError, match=r"'mlx5_9'; this host has mlx5_0, mlx5_0:2"):
        check_active(("mlx5_9",))
    with pytest.raises(SetupError, match="mlx5_0:2 is DOWN"):
        check_active(("mlx5_0:2",))


@pytest.mark.parametrize(
    ("working", "chosen"),
    [
        ([(0, 0), (1, 1)], [(0, 0), (1, 1)]),
        ([(0, 1), (1, 0)], [(0, 1), (1, 0)]),
        ([(0, 0), (0, 1), (1, 0), (1, 1)], [(0, 0), (1, 1)]),
        ([(0, 0), (0, 1)], [(0, 0), (0, 1)]),
        (list(itertools.product(range(2), range(4))), [(0, 0), (0, 3), (1, 1), (1, 2)]),
        ([], []),
    ],
)
def test_pairs_are_few_and_balanced(working, chosen):
    assert choose_pairs(working) == chosen


def test_only_working_pairs_are_chosen_and_no_reachable_nic_is_left_out():
    pairs = list(itertools.product(range(3), repeat=2))
    for mask in range(2 ** len(pairs)):
        working = [pair for bit, pair in enumerate(pairs) if mask >> bit & 1]
        chosen = choose_pairs(working)
        assert set(chosen) <= set(working)
        for side in (0, 1):
            assert {pair[side] for pair in chosen} == {pair[side] for pair in working}


@pytest.mark.parametrize(
    "ranges", [[], [(100, 49)], [(100, 51)], [(100, 20), (121, 29)], [(100, 50), (150, 1)]]
)
def test_keys_that_are_not_exactly_the_peers_pool_are_refused(ranges):
    regions = [(100, 30), (120, 30)]
    check_cover([Span(100, 20, 0, 1), Span(120, 30, 0, 2)], regions)
    with pytest.raises(ValueError, match="keys"):
        check_cover([Span(address, size, 0, 1) for address, size in ranges], regions)


@pytest.mark.parametrize(
    "change", [{"mtu": 0}, {"lid": -1}, {"max_write": 0}, {"gids": []}, {"max_write": 2**40}]
)
def test_nic_info_with_an_impossible_value_is_refused(sysfs, change):
    info = NicInfo("mlx5_0", sysfs.nic("mlx5_0").gids(), 0, 1024, 2**30)
    assert NicInfo.from_peer(info.to_dict() | {"newer": 1}) == info
    with pytest.raises(ValueError):
        NicInfo.from_peer(info.to_dict() | change)
