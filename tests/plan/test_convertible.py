"""Which two specs fit, and what is said of those that do not."""

import re

import pytest

from kvxfer import CacheGroup, CacheSpec, StatePart, StaticScales, TransferError
from kvxfer.plan.convertible import check_convertible

BASE = {"num_layers": 2, "num_kv_heads": 4, "head_dim": 64, "block_size": 16, "dtype": "float16"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": "bfloat16"}, "dtype is 'float16' at the sender and 'bfloat16' at the receiver"),
        ({"model": "scale=0.5"}, "model is '' at the sender and 'scale=0.5'"),
        ({"num_layers": 3}, "num_layers is 2 at the sender and 3"),
        ({"num_kv_heads": 8}, "num_kv_heads is 4 at the sender and 8"),
        ({"head_dim": 128}, "head_dim is 64 at the sender and 128"),
        ({"v_head_dim": 32}, "v_head_dim is 64 at the sender and 32"),
        ({"scales": True}, "scales is False at the sender and True"),
        ({"layout": "packed"}, "layout is 'NHD' at the sender and 'packed'"),
        ({"groups": [CacheGroup("w", [0, 1], window=8)]}, "window of layer 0 is None .* 8"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_both_values(change, words):
    with pytest.raises(TransferError, match=words) as refusal:
        check_convertible(CacheSpec(**BASE), CacheSpec(**BASE | change))
    assert refusal.value.reason == "mismatch" and not refusal.value.retryable


def state(*parts):
    parts = [StatePart(*part) for part in parts]
    return {"groups": [CacheGroup("s", [0, 1], state=True, state_parts=parts)]}


def scaled(last):
    return {"dtype": "fp8", "static_scales": [StaticScales(), StaticScales(v=[2, 2, 2, last])]}


PACKED, INTO_FP8 = {"layout": "packed"}, {"dtype": "fp8", "quantize": True}
CONTEXT = PACKED | {"tp_size": 2, "cp_size": 2}


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (PACKED, PACKED | {"block_size": 32}, "block_size of an opaque layout is 16 .* 32"),
        (PACKED, CONTEXT, "cp_size of an opaque layout is 1 .* 2"),
        (CONTEXT, CONTEXT | {"cp_interleave": 4}, "cp_interleave of an opaque layout is 1 .* 4"),
        ({}, {"dtype": "fp8"}, "dtype is 'float16' .* only with `quantize`"),
        ({"dtype": "float32"}, INTO_FP8, "dtype is 'float32'"),
        ({"dtype": "fp8_e5m2"}, INTO_FP8, "dtype is 'float8_e5m2'"),
        ({"quantize": True}, {"dtype": "fp8"}, "dtype is 'float16'"),
        (PACKED, PACKED | INTO_FP8, "dtype is 'float16'.* an opaque layout"),
        ({"scales": True}, {"scales": True} | INTO_FP8, "dtype is 'float16'.* `scales`"),
        (scaled(1), scaled(0.5) | INTO_FP8, r"static_scales\[1\].v of head 3 is 1.0 .* 0.5"),
        ({"dtype": "fp8"}, scaled(2), r"static_scales\[1\].v of head 0 is 1.0 .* 2.0"),
        (state((4, 8), (1, 2)), state((4, 8), (2, 1)), r"state_parts .* \[\(4, 8\), \(2, 1\)\]"),
        (state((4, 64)), {}, "state_parts"),
        ({}, {"num_layers": 3, "draft_layers": 1, "layers": [2]}, "holds no other layers"),
        ({}, {"draft_layers": 1}, "num_layers without draft_layers is 2 .* 1"),
        ({"num_layers": 3, "draft_layers": 1}, {"num_layers": 4, "draft_layers": 2}, "^draft_lay"),
    ],
)
def test_more_that_is_refused(ours, theirs, words):
    with pytest.raises(TransferError) as refusal:
        check_convertible(CacheSpec(**BASE | ours), CacheSpec(**BASE | theirs))
    assert refusal.value.reason == "mismatch" and re.search(words, refusal.value.message)
