"""Each kind of cache, in real servers behind the real router."""

import pytest

from tests.integrations.sglang.trio import DECODE_CACHE, routed
from tests.sglang_rig.servers import Engine, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.sglang, pytest.mark.timeout(900)]
TP = "--tp-size", 2
DCP = *TP, "--dcp-size", 2
DP_ATTENTION = *TP, "--attn-dp-size", 2, "--enable-dp-lm-head"
# The model, prefill's and decode's flags, and the parts that are blanked.
CASES = {
    "mla": ("mla", (*TP, "--page-size", 16), ("--page-size", 4, DECODE_CACHE), ["pages"]),
    "mla to context parallel": (
        "mla",
        ("--page-size", 16),
        (*DCP, "--page-size", 4, DECODE_CACHE),
        ["pages"],
    ),
    "mla from context parallel": ("mla", (*DCP, "--page-size", 4), (), []),
    "mla with dp attention": ("mla", DP_ATTENTION, DP_ATTENTION, []),
    "window": ("window", ("--page-size", 16), (*TP, "--page-size", 4), ["pages", "states"]),
    "window cached": ("window", ("--page-size", 4), ("--page-size", 16, DECODE_CACHE), []),
    "mamba": ("mamba", (), TP, ["pages", "states"]),
    "mamba cached": ("mamba", TP, (DECODE_CACHE,), []),
    "mamba-2 to two ranks": ("mamba2", (), TP, ["states"]),
    "mamba-2 from two ranks": ("mamba2", TP, (), []),
    "indexer": ("indexer", (), (), ["pages", "states"]),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_one_engines_log_probabilities_unless_it_is_blanked(case):
    kind, sending, receiving, parts = CASES[case]
    model = tiny(kind)
    prefill = Engine(model, "prefill", *sending)
    decode = Engine(model, "decode", *receiving)
    servers = routed(Engine(model, "single"), prefill, decode)
    with serving(*servers):
        servers.agree_on_every_kind()
        servers.agree_in_a_storm_of_aborts(16)
        for part in parts:
            servers.differ_when_blanked(part)
