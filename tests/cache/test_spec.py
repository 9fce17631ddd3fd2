"""The fields of a spec that divide tokens, states and blocks, or narrow numbers."""

import json

import pytest
import torch

from kvxfer import CacheGroup, CacheSpec, KVCache, StatePart, StaticScales
from kvxfer.cache.spec import spec_from_dict, spec_to_dict

PARTS = [StatePart(4, 3), StatePart(1, 5), StatePart(2, 7, offset=20)]


def spec(group=None, **fields):
    groups = () if group is None else [CacheGroup("g", [0], **group)]
    return CacheSpec(1, 4, 8, 16, **{"dtype": "fp8", "groups": groups} | fields)


@pytest.mark.parametrize(
    ("made", "shape"),
    [
        (spec(tp_size=4, tp_rank=3, cp_size=2, cp_interleave=5), (5, 16, 2, 8)),
        (spec({"cp_size": 1}, tp_size=4, cp_size=2), (5, 16, 1, 8)),
        (spec({"split": 4}), (20, 4, 4, 8)),
        (spec({"state": True, "state_parts": PARTS}, tp_size=2), (5, 27)),
        (spec(static_scales=[StaticScales(torch.tensor(0.1), torch.ones(4))]), (5, 16, 4, 8)),
    ],
)
def test_tensors_have_the_documented_shapes_and_the_spec_survives_a_message(made, shape):
    cache = KVCache.allocate(made, 5)
    assert cache.k[0].shape == shape and cache.nbytes == 5 * made.block_bytes
    assert KVCache.wrap(made, cache.k, cache.v).num_blocks == 5
    assert spec_from_dict(json.loads(json.dumps(spec_to_dict(made)))) == made


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: spec(tp_size=2, cp_size=4), "cp_size=4 must divide tp_size=2"),
        (lambda: spec(tp_size=6, cp_size=2), "with cp_size=2 cannot split num_kv_heads=4"),
        (lambda: spec(cp_interleave=0), "cp_interleave must be"),
        (lambda: spec({"state": True, "cp_size": 2}, tp_size=2), "can have no cp_size"),
        (lambda: spec({"split": 3}), "split=3 must divide block_size=16"),
        (lambda: spec({"split": 2, "layout": "opaque:x"}), "can have no split"),
        (lambda: spec({"state_parts": PARTS}), "needs state=True"),
        (lambda: spec({"state": True, "state_parts": [(4, 3)]}), "must be a StatePart"),
        (lambda: spec({"state": True, "state_parts": PARTS[:1] * 65}), "may have 64 parts"),
        (lambda: spec({"state": True, "state_parts": PARTS[::-1]}, tp_size=3), "cannot split a"),
        (lambda: spec({"state": True, "state_parts": PARTS * 2}), "starts at 20, but the last"),
        (
            lambda: CacheSpec(4096, 1, 1, 1, "fp8", draft_layers=257),
            "draft_layers must be .* to 256",
        ),
        (lambda: spec(draft_layers=1), "draft_layers must be an integer from 0 to 0"),
        (lambda: spec(static_scales=[]), "static_scales has 0 layers, not 1"),
        (lambda: spec(static_scales=[StaticScales([1, 2])]), "has 2 heads, not 4"),
        (lambda: spec(quantize="no"), "quantize must be True or False"),
        (lambda: StaticScales(0), "a static scale must be"),
        (lambda: StaticScales(v=[float("nan")]), "a static scale must be"),
        (lambda: StaticScales("1"), "a static scale must be"),
    ],
)
def test_a_contradiction_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_tensors_that_do_not_fit_a_split_or_a_state_in_parts_are_refused():
    odd = torch.zeros(9, 8, 4, 8)
    with pytest.raises(ValueError, match=r"needs \[blocks \* 2, "):
        KVCache.wrap(spec({"split": 2}, dtype="float32"), [odd], [odd.clone()])
    states = spec({"state": True, "state_parts": PARTS}, dtype="float32")
    with pytest.raises(ValueError, match="must be contiguous within a state"):
        KVCache.wrap(states, [torch.zeros(5, 68)[:, ::2]])
