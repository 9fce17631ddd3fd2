"""Writes between processes. Every byte of decode's memory is compared, guards included."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvxfer.bench.fastdeploy import Communicating
from kvxfer.bench.transfer.side import Place
from kvxfer.cache.spec import spec_to_dict
from kvxfer.daemon.settings import REFERENCE
from kvxfer.settings import EndpointSettings
from tests.harness.endpoints import until
from tests.integrations.fastdeploy.nodes import HOST, Nodes, Pool, apply

NO_SCALES = Pool((16384, 16384, 0, 0))
LOCAL, REMOTE = [7, 0, 1, 2, 11], [11, 4, 5, 6, 0]


def write_and_compare(prefill, decode, pool, layers=(2, 0)):
    expected = pool.contents()
    for layer in layers:
        assert prefill.write(decode.at, LOCAL, REMOTE, layer) == 0, prefill.logged()
        apply(expected, pool, pool.contents(1), pool, LOCAL, REMOTE, layer)
    assert np.array_equal(decode.contents(), expected)


def test_the_reference_workload(nodes):
    link = EndpointSettings(transport=nodes.transport, device=nodes.device)
    prefill, decode = (
        nodes.child().make(Communicating, Place(sending, link, HOST, HOST))
        for sending in (True, False)
    )
    # Soft-RoCE takes 100 s for all 64 blocks of each request; the benchmark moves those.
    blocks = 2 if nodes.transport == "rdma" else 64
    pool, draw = (spec_to_dict(REFERENCE), 4 * blocks), ("request", 4, blocks, "scattered")
    prefill.open(*pool)
    assert prefill.connect(decode.open(*pool))["transport"] == nodes.transport
    prefill.prepare(*draw)
    prefill.aim(decode.prepare(*draw))
    assert len(prefill.send()) == 4 * 61
    assert decode.check() is None


@pytest.mark.parametrize("form", [7, 9])
def test_the_older_constructors(nodes, form):
    prefill, decode = nodes.pair(NO_SCALES, form=form, tp=(2, 1))
    assert [peer["transport"] for peer in prefill.peers()] == [nodes.transport]
    write_and_compare(prefill, decode, NO_SCALES)


def test_mla_with_scales_and_sizes_that_divide_by_nothing(nodes):
    pool = Pool((1151, 0, 3, 0))
    write_and_compare(*nodes.pair(pool), pool)


def test_prefills_of_three_tp_sizes_write_their_slices_of_one_decode(nodes):
    narrow = Pool((4096, 4096, 64, 64))
    wide = narrow.times(4)._replace(blocks=20)
    decode, expected = nodes.start("decode", wide, tp=(2, 1)), wide.contents()
    # Each is (prefill's TP size, its rank, the slices in a block, its slice, its blocks there).
    for size, rank, slices, index, remote in [
        (8, 5, 4, 1, [19, 3]),
        (8, 7, 4, 3, [19, 3]),
        (4, 2, 2, 0, [4, 5]),
        (2, 1, 1, 0, [0, 18]),
    ]:
        pool = narrow.times(4 // slices)
        prefill = nodes.start("prefill", pool, seed=rank, tp=(size, rank))
        assert prefill.connect(decode.at, 2) == 0, prefill.logged()
        assert prefill.write(decode.at, [2, 3], remote, 1) == 0
        apply(expected, wide, pool.contents(rank), pool, [2, 3], remote, 1, index)
        nodes.release(prefill)
    assert np.array_equal(decode.contents(), expected)


def test_two_ranks_of_the_nine_argument_form_fill_a_block(local):
    wide = NO_SCALES.times(2)
    decode, expected = local.start("decode", wide, form=9), wide.contents()
    for rank in range(2):
        prefill = local.start("prefill", NO_SCALES, seed=rank, form=9, tp=(2, rank))
        assert prefill.connect(decode.at, 1) == 0
        assert prefill.write(decode.at, LOCAL, REMOTE, 0) == 0
        apply(expected, wide, NO_SCALES.contents(rank), NO_SCALES, LOCAL, REMOTE, 0, rank)
    assert np.array_equal(decode.contents(), expected)


def test_threads_write_to_two_decodes_at_once(nodes):
    pool = Pool((2048, 2048, 32, 32), layers=6, blocks=16)
    prefill, first = nodes.pair(pool)
    second = nodes.start("decode", pool)
    assert prefill.connect(second.at) == 0
    random, source, writes = np.random.default_rng(0), pool.contents(1), []
    expected = {first: pool.contents(), second: pool.contents()}
    for decode in expected:
        for local, remote in zip(
            *(random.permutation(16).reshape(4, 4) for _ in "ab"), strict=True
        ):
            for layer in range(pool.layers):
                writes.append((decode.at, local, remote, layer))
                apply(expected[decode], pool, source, pool, local, remote, layer)
    assert prefill.write_together([writes[i] for i in random.permutation(48)]) == [0] * 48
    for decode, contents in expected.items():
        assert np.array_equal(decode.contents(), contents)


def test_decode_takes_hundreds_of_writes_that_came_while_it_was_busy(local):
    pool = Pool((64, 64, 0, 0), layers=1, blocks=200)
    prefill, decode = local.pair(pool)
    writes = [(decode.at, [block], [block], 0) for block in range(pool.blocks)]
    decode.go_deaf()
    with ThreadPoolExecutor() as threads:
        written = threads.submit(prefill.write_together, writes, len(writes))
        decode.hear_again(len(writes))
        assert written.result() == [0] * len(writes), prefill.logged()


def test_a_restarted_decode_is_written_only_after_a_new_connect(nodes):
    pool = Pool()
    prefill, decode = nodes.pair(pool)
    write_and_compare(prefill, decode, pool)
    decode.remote.kill()
    assert prefill.write(decode.at, LOCAL, REMOTE, 1) == -1
    until(lambda: not prefill.is_connected(decode.at))
    assert prefill.connect(decode.at) == 2

    decode = nodes.start("decode", pool, port=decode.at)
    assert prefill.write(decode.at, LOCAL, REMOTE, 1) == -1
    assert prefill.connect(decode.at) == 0
    assert prefill.is_connected(decode.at)
    write_and_compare(prefill, decode, pool)


def test_a_write_to_a_frozen_decode_fails_by_its_deadline(local):
    prefill, decode = local.pair(Pool(), KVXFER_TIMEOUT="0.2", KVXFER_PEER_TIMEOUT="600")
    decode.remote.freeze()
    assert prefill.write(decode.at, LOCAL, REMOTE, 0) == -1
    assert "expired" in prefill.logged()


def test_decode_outlives_a_killed_prefill(local):
    pool = Pool()
    first, decode = local.pair(pool)
    first.remote.kill()
    until(lambda: not decode.peers())
    second = local.start("prefill", pool, seed=1)
    assert second.connect(decode.at) == 0
    write_and_compare(second, decode, pool)


def test_checksums(local):
    write_and_compare(*local.pair(Pool(), KVXFER_CHECKSUM="1"), Pool())


@pytest.mark.rdma
def test_the_originals_variables_choose_the_nic():
    env = {"KVCACHE_RDMA_GID_INDEX": "1", "KVCACHE_IB_TIMEOUT": "16", "KVCACHE_RELAX_ORDERING": "1"}
    with Nodes("rdma") as nodes:
        prefill, decode = nodes.pair(Pool(), KVCACHE_RDMA_NICS="rxe1,rxe0", **env)
        write_and_compare(prefill, decode, Pool())
        assert list(prefill.peers()[0]["nics"]) == ["rxe1"]


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_gpu_pools_over_tcp(devices):
    with Nodes("tcp", devices[0]) as here, Nodes("tcp", devices[1]) as there:
        prefill, decode = here.start("prefill", Pool(), seed=1), there.start("decode", Pool())
        assert prefill.connect(decode.at) == 0, prefill.logged()
        write_and_compare(prefill, decode, Pool())
