"""A receiver that takes a 16-bit cache into fp8, through each real transport."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvxfer import CacheSpec, StaticScales
from tests.harness import fp8, pools

EVERY_NUMBER = np.arange(2**16, dtype=np.uint16)
HEADS, TOKENS = 2, 512
SCALES = [StaticScales(), StaticScales(0.03, [2.0**-20, 317.0])]
PAIRS = [(source, target) for source in ("bfloat16", "float16") for target in fp8.FORMATS]


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("scale", [1.0, 0.03, 317.0])
def test_the_oracle_rounds_as_torch_does(source, target, scale):
    wide = torch.from_numpy(EVERY_NUMBER.view(np.int16)).view(getattr(torch, source)).float()
    most = torch.finfo(kind := getattr(torch, target)).max
    rounded = (wide / torch.tensor(scale)).clamp(-most, most).to(kind).view(torch.uint8)
    expected = torch.where(wide.isnan(), fp8.NAN, rounded).numpy()
    assert np.array_equal(fp8.store(EVERY_NUMBER, source, scale, target), expected)


def arrays(host):
    return [host.array(layer, part) for layer in range(len(SCALES)) for part in "kv"]


def give_each_head_every_number(end):
    with pools.on_host(end.cache.memory, write=True) as host:
        for array in arrays(host):
            array[:] = EVERY_NUMBER.view(np.uint8).reshape(*array.shape[:2], 1, -1)


def by_head(end):
    with pools.on_host(end.cache.memory) as host:
        return np.concatenate([np.moveaxis(a, 2, 0).reshape(HEADS, -1) for a in arrays(host)])


def test_every_number_is_rounded_as_an_engine_would_and_half_the_bytes_move(cluster):
    wide, blocks = CacheSpec(len(SCALES), HEADS, 128, 16, "bfloat16"), list(range(TOKENS // 16))
    sender, receiver = cluster.sender(wide), cluster.receiver(wide)
    scales = [
        s for layer in SCALES for part in (layer.k, layer.v) for s in np.broadcast_to(part, HEADS)
    ]
    # RDMA narrows with the code that the streams use, and each pair is slow in the emulated guest.
    for source, target in PAIRS[:1] if cluster.path.transport == "rdma" else PAIRS:
        narrow = replace(wide, dtype=target, static_scales=SCALES, quantize=True)
        sender.start("Sender", replace(wide, dtype=source), len(blocks), cluster.path)
        receiver.start("Receiver", narrow, len(blocks), cluster.path, checksum=True)
        sender.run(give_each_head_every_number)
        receiver.expect("a", blocks, TOKENS)
        sender.send("a", receiver.address, blocks, TOKENS)
        sender.ready("a")
        assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
        expected = [fp8.store(EVERY_NUMBER, source, scale, target) for scale in scales]
        assert np.array_equal(receiver.run(by_head), expected), (source, target)
        assert sender.metric("kvxfer_bytes_total") == len(blocks) * wide.block_bytes // 2
