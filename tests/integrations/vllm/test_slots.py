"""Context-parallel workers put each token where vLLM's own slot mapping looks for it."""

import itertools
import json
import subprocess
from contextlib import ExitStack, closing

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.formats import Format
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Chunk, Load, Step
from tests.engine_rig.network import only_loopback
from tests.harness.endpoints import until
from tests.vllm_rig import servers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
TOKENS, BLOCKS, SKIP = 700, 64, 256
TABLE = list(range(BLOCKS - 1, 0, -1))
KEY = TransferKey("xfer/0.0", TOKENS, b"tag")
SHAPES = [(1, 1, 16), (2, 1, 32), (3, 4, 16), (4, 64, 64), (8, 1, 16)]
"""The ranks, the interleave, and the block size."""
ASK_VLLM = """
import json, sys, torch
from vllm_cpu_shim.context import local_slot
tokens, table, shapes = json.loads(sys.argv[1])
at, table = torch.arange(tokens), torch.tensor(table)
print(json.dumps([
    [local_slot(at, table[at // (block * size)], block, block, rank, size, run, -1).tolist()
     for rank in range(size)]
    for size, run, block in shapes
]))
"""


@pytest.fixture(scope="module")
def slots():
    """By shape and rank: the slot of each token, or -1."""
    servers.install()
    command = [servers.VENV / "bin/python", "-c", ASK_VLLM, json.dumps([TOKENS, TABLE, SHAPES])]
    with only_loopback():
        printed = subprocess.check_output(command).splitlines()[-1]
    return dict(zip(SHAPES, map(torch.tensor, json.loads(printed)), strict=True))


def cache(shape, own_slots, first):
    """An MLA layer in which the rank's tokens from `first` on have their own numbers."""
    rows = torch.zeros(BLOCKS * shape[2], 4)
    (tokens,) = torch.where((own_slots >= 0) & (torch.arange(TOKENS) >= first))
    rows[own_slots[tokens]] = 1.0 + tokens[:, None]
    return rows.view(BLOCKS, 1, shape[2], 4)


def layout(shape, rank, tensor):
    size, interleave, block = shape
    form = Format(backend="FLASHMLA", block_size=block, shape=(1, block, 16), cp_size=size)
    ranks = {"tp_size": size, "tp_rank": rank, "cp_interleave": interleave}
    return Layout({"attn": form}, {"attn": tensor}, BLOCKS, model="m", **ranks)


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.permutations(SHAPES, 2)), ids=str)
def test_a_chunked_prompt_with_a_prefix_hit_arrives_in_its_slots(slots, ours, theirs):
    with ExitStack() as stack:

        def start(kind, shape, first):
            tensors = [cache(shape, own, first) for own in slots[shape]]
            made = (
                kind(layout(shape, *each), Settings(), CollectorRegistry())
                for each in enumerate(tensors)
            )
            return tensors, [stack.enter_context(closing(worker)) for worker in made]

        _, prefills = start(PrefillWorker, ours, 0)
        tensors, decodes = start(DecodeWorker, theirs, TOKENS)
        load = Load("d", KEY, [TABLE], SKIP, [prefill.address for prefill in prefills])
        for decode in decodes:
            decode.begin(Step(loads=[load]))
        for upto, prefill in itertools.product((384, TOKENS), prefills):
            prefill.begin(Step(chunks=[Chunk("p", KEY, [TABLE], upto)]))
            prefill.end()
        for decode, tensor, own in zip(decodes, tensors, slots[theirs], strict=True):
            assert until(lambda: decode.finished()[0]) == {"d"}  # noqa: B023
            assert tensor.equal(cache(theirs, own, SKIP))
        for prefill in prefills:
            prefill.begin(Step(held=["p"]))
            assert until(prefill.finished) == {"p"}
