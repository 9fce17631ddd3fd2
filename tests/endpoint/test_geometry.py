"""Any prefill shape to any decode shape, through each real transport."""

import dataclasses
import itertools

import numpy as np
import pytest

from kvxfer import CacheGroup, CacheSpec
from tests.harness.endpoints import End, until
from tests.harness.shapes import Case, Rank, draw_case


def open_ranks(host, kind, ranks, path, options):
    """Several ranks in one process, to spare the test a dozen processes."""
    for old in getattr(host, "ranks", ()):
        old.close()
    host.ranks = [End() for _ in ranks]
    pairs = zip(host.ranks, ranks, strict=True)
    return [end.open(kind, rank.spec, rank.num_blocks, path, **options) for end, rank in pairs]


def send_all(host, case, to):
    for end, rank in zip(host.ranks, case.prefill, strict=True):
        end.send("r", to, rank.blocks, case.num_tokens, timeout=50, upto=case.chunks[0])
        for upto in case.chunks:
            if upto != case.chunks[0]:
                end.on("r", "extend", rank.blocks, upto)
            end.fill(rank.blocks, case.num_tokens, upto=upto)
            end.ready("r")


def expect_all(host, case, source):
    for end, rank in zip(host.ranks, case.decode, strict=True):
        end.expect(
            "r", rank.blocks, case.num_tokens, skip_tokens=case.skip, timeout=50, source=source
        )


def outcomes(host):
    return [(end.outcome("r"), end.on("r", "error"), end.on("r", "nbytes")) for end in host.ranks]


def all_arrived(host, case):
    pairs = zip(host.ranks, case.decode, strict=True)
    return all(end.holds_only(case.arrival(rank)) for end, rank in pairs)


@pytest.fixture
def cross(cluster):
    """Moves a case between two processes, checks every byte, and returns each sender's count."""
    tiny = CacheSpec(1, 1, 1, 1, "uint8")
    prefill, decode = cluster.sender(tiny), cluster.receiver(tiny)

    def run(case, *, dial_prefill=False, checksum=False):
        listen = {"listen": "127.0.0.1:0" if dial_prefill else None, "checksum": checksum}
        sources = prefill.run(open_ranks, "Sender", case.prefill, cluster.path, listen)
        targets = decode.run(open_ranks, "Receiver", case.decode, cluster.path, {})
        decode.run(expect_all, case, sources if dial_prefill else None)
        prefill.run(send_all, case, None if dial_prefill else targets)
        sent, received = prefill.run(outcomes), decode.run(outcomes)
        assert {outcome for outcome, _, _ in sent + received} == {"ok"}, (case, sent, received)
        assert decode.run(all_arrived, case), case
        assert sum(n for _, _, n in sent) == sum(n for _, _, n in received)
        return [nbytes for _, _, nbytes in sent]

    run.decode = decode
    return run


def ranks(spec, tp_size, blocks, num_blocks=12):
    return [
        Rank(dataclasses.replace(spec, tp_size=tp_size, tp_rank=rank), num_blocks, blocks)
        for rank in range(tp_size)
    ]


def test_a_sample_of_random_shapes(cluster, cross):
    count = 200 if cluster.path.device == "cuda" else 8 if cluster.path.transport == "rdma" else 40
    for seed in range(10_000, 10_000 + count):
        cross(draw_case(seed, most_ranks=4), dial_prefill=seed % 3 == 0, checksum=seed % 2 == 0)


def test_replicated_heads_arrive_once_each(cross):
    spec = CacheSpec(2, 2, 64, 16, "bfloat16")
    sent = cross(Case(ranks(spec, 4, [2, 0, 1]), ranks(spec, 1, [5, 9, 7]), 40, 0, [40]))
    one_head = 2 * 2 * 40 * 128
    assert sorted(sent[:2]) == sorted(sent[2:]) == [0, one_head]


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(4, 2), (1, 4)])
def test_every_rank_gets_the_whole_latent(cross, prefill_tp, decode_tp):
    spec = CacheSpec(2, 1, 72, 16, "bfloat16", mla=True)
    case = Case(ranks(spec, prefill_tp, [2, 0, 1]), ranks(spec, decode_tp, [5, 9, 7]), 40, 0, [40])
    assert sum(cross(case)) == decode_tp * 2 * 40 * 144


def test_block_sizes_and_layouts_convert_token_by_token(cross):
    layouts = itertools.product(["NHD", "HND"], repeat=2)
    for (a, b), (src, dst) in itertools.product([(64, 16), (16, 64), (24, 16)], layouts):
        prefill = ranks(CacheSpec(1, 2, 32, a, "fp8", src, scales=True), 1, [4, 1, 7, 0, 9])
        decode = ranks(CacheSpec(1, 2, 32, b, "fp8", dst, scales=True), 1, [8, 2, 3, 11, 5])
        cross(Case(prefill, decode, 70, 0, [70]))


def test_pipeline_stages_match_layers_by_number(cross):
    spec = CacheSpec(7, 2, 16, 16, "float16")
    stages = [dataclasses.replace(spec, layers=layers) for layers in ([2, 0, 1], [6, 3, 5, 4])]
    decode = dataclasses.replace(spec, layers=[5, 1, 6, 0, 3, 2, 4])
    cross(
        Case([Rank(stage, 4, [1, 3]) for stage in stages], [Rank(decode, 4, [2, 0])], 20, 0, [20])
    )


def test_groups_move_only_their_own_blocks(cross):
    groups = [
        CacheGroup("full", [0]),
        CacheGroup("window", [1], window=24),
        CacheGroup("state", [2], state=True, head_dim=1000, block_size=64),
    ]
    spec = CacheSpec(3, 1, 8, 16, "uint8", groups=groups)
    blocks = {"full": list(range(7)), "window": [-1] * 4 + [9, 2, 5], "state": [0, 3, 4]}
    case = Case([Rank(spec, 12, blocks)], [Rank(spec, 12, blocks)], 100, 0, [33, 90, 100])
    assert cross(case) == [100 * 16 + 24 * 16 + 1000]


@pytest.mark.parametrize(("num_tokens", "skip"), [(100, 48), (100, 53), (96, 96)])
def test_a_prefix_hit_is_neither_sent_nor_written(cross, num_tokens, skip):
    spec = CacheSpec(1, 1, 8, 16, "uint8")
    both = ranks(spec, 1, [3, 1, 4, 0, 5, 9, 2])
    assert cross(Case(both, both, num_tokens, skip, [num_tokens])) == [(num_tokens - skip) * 16]


def test_each_chunk_leaves_as_it_is_computed(cluster):
    spec = CacheSpec(2, 2, 64, 16, "bfloat16")
    sender, receiver = cluster.sender(spec), cluster.receiver(spec)
    receiver.expect("a", [9, 8, 7, 6], 60)
    sender.send("a", receiver.address, [4, 2, 0], 60, upto=40)
    sender.fill([4, 2, 0], 40)
    with pytest.raises(ValueError, match="not every layer"):
        sender.on("a", "extend", [4, 2, 0, 1], 60)
    sender.ready("a")
    until(lambda: receiver.holds([9, 8], 32))
    with pytest.raises(ValueError, match="given before"):
        sender.on("a", "extend", [4, 3, 0, 1], 60)
    sender.on("a", "extend", [4, 2, 0, 1], 60)
    sender.fill([4, 2, 0, 1], 60)
    sender.ready("a")
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
    assert receiver.holds_only(([9, 8, 7, 6], 60))


def test_a_rank_with_nothing_to_send_needs_no_ready_and_no_expect(cluster):
    spec = CacheSpec(1, 2, 8, 16, "uint8", tp_size=2)
    sender = cluster.sender(dataclasses.replace(spec, tp_rank=1))
    receiver = cluster.receiver(spec)
    sender.send("a", receiver.address, [0], 5)
    assert sender.outcome("a") == "ok"
    assert receiver.api("offers") == []


def test_a_mismatched_peer_is_refused_and_others_carry_on(cluster):
    spec = CacheSpec(1, 2, 8, 16, "float16")
    receiver, good = cluster.receiver(spec), cluster.sender(spec)
    other = cluster.sender(dataclasses.replace(spec, dtype="bfloat16"))
    other.send("a", receiver.address, [0], 5)
    assert other.outcome("a") == "mismatch"
    assert "'bfloat16' at the sender and 'float16' at the receiver" in str(other.on("a", "error"))
    good.fill([0], 5)
    receiver.expect("b", [1], 5)
    good.send("b", receiver.address, [0], 5)
    good.ready("b")
    assert receiver.outcome("b") == "ok" and receiver.holds_only(([1], 5))


def test_small_fragments_are_packed_and_counted(cluster):
    spec = CacheSpec(2, 8, 128, 16, "bfloat16")
    blocks = np.random.default_rng(0).permutation(32)[:16].tolist()
    sender = cluster.sender(spec)
    receivers = [cluster.receiver(rank.spec) for rank in ranks(spec, 8, blocks)[:1]]
    sender.fill(blocks, 256)
    receivers[0].expect("a", blocks, 256)
    sender.send("a", receivers[0].address, blocks, 256)
    sender.ready("a")
    assert sender.outcome("a") == "ok" and receivers[0].holds_only((blocks, 256))
    slices = 2 * 2 * 256  # of 256 B each
    if "the sender's pool" in sender.api("status")["peers"][0]["why"]:
        assert receivers[0].metric("kvxfer_fragments_total", mode="direct") == slices
    else:
        assert sender.metric("kvxfer_fragments_total", mode="packed") == slices
