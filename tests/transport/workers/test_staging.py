"""Each way between a GPU pool and pinned memory moves exactly the right bytes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from kvxfer import CacheSpec, KVCache
from kvxfer.bench.rdma_rig import Rig
from kvxfer.transport import tuning
from tests.harness import pools
from tests.harness.endpoints import Cluster, Path
from tests.transport.workers.support import start


class Case(NamedTuple):
    src: CacheSpec
    dst: CacheSpec
    tokens: int
    batch_from: int = tuning.BATCH_FROM

    def table(self, spec, seed):
        """Scattered, in a pool that has two blocks to spare."""
        needed = -(-self.tokens // spec.block_size)
        return np.random.default_rng(seed).permutation(needed + 2)[:needed].astype(np.int32)


LARGE = CacheSpec(3, 8, 128, 32, "float16")  # fragments of 64 KiB
SMALL = CacheSpec(3, 1, 64, 16, "float16", scales=True)
HUGE = CacheSpec(2, 8, 128, 2048, "float16")  # a block of 8 MiB, twice the scratch
CASES = {
    "large fragments": Case(LARGE, LARGE, 1500),
    "small fragments": Case(SMALL, SMALL, 12_003),
    "converted": Case(LARGE, replace(LARGE, layout="HND", block_size=24), 1500),
    "huge blocks": Case(HUGE, HUGE, 3500),
    "huge blocks converted": Case(HUGE, replace(HUGE, layout="HND"), 3500),
    "large fragments unbatched": Case(LARGE, LARGE, 1500, batch_from=0),
    "huge blocks unbatched": Case(HUGE, HUGE, 3500, batch_from=0),
}
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("case", CASES.values(), ids=CASES),
]
DEVICE = "cuda"


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_streams(case, transport):
    src, dst = case.table(case.src, 0), case.table(case.dst, 1)
    numbers = {"BATCH_FROM": case.batch_from}
    with Cluster(Path(transport, DEVICE)) as cluster:
        sender = start(cluster, "Sender", case.src, len(src) + 2, numbers)
        receiver = start(cluster, "Receiver", case.dst, len(dst) + 2, numbers)
        sender.fill(src, case.tokens)
        receiver.expect("a", dst, case.tokens)
        sender.send("a", receiver.address, src, case.tokens)
        sender.ready("a")
        assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
        assert receiver.holds_only((dst, case.tokens))


def test_staged_rdma(case, monkeypatch):
    monkeypatch.setattr(tuning, "BATCH_FROM", case.batch_from)
    src, dst = case.table(case.src, 0), case.table(case.dst, 1)
    source = KVCache.allocate(case.src, len(src) + 2, DEVICE)
    target = KVCache.allocate(case.dst, len(dst) + 2, DEVICE)
    pools.fill(source.memory, src, case.tokens)
    pools.poison(target.memory)
    with Rig(source.memory, target.memory, staged=True) as rig:
        rig.move([(src, dst)], case.tokens)
    assert pools.holds_only(target.memory, (dst, case.tokens))
