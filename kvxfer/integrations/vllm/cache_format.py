"""The ways in which two engines compare their caches' dtypes and scales."""

from collections.abc import Collection, Mapping

from kvxfer.integrations.common.digests import digest
from kvxfer.integrations.vllm.drafts import by_drafts
from kvxfer.integrations.vllm.scales import Scales, largest

WIDE = "dtype before quantizing"
"""The method by which a decode that quantizes compares. It leaves the scales aside."""


def cache_format(
    configured: str, dtypes: Mapping[str, str], scales: Scales, drafts: Collection[str]
) -> dict[str, str]:
    """`dtypes` are the layers' own. A checkpoint can choose them without the scheduler knowing."""

    def without(layers: Collection[str]) -> dict[str, str]:
        kinds = sorted({dtype for name, dtype in dtypes.items() if name not in layers})
        kept = {name: parts for name, parts in scales.items() if name not in layers}
        return {"value": f"{' and '.join(kinds)} scales={digest(kept, 8)}"}

    methods = by_drafts(without(drafts), without(()) if drafts else None)
    most = {name: pair for name, pair in largest(scales).items() if pair != [1, 1]}
    methods["value"] = f"{configured} scales={digest(most, 8)}"  # for older peers
    kinds = set(dtypes.values())
    return methods | ({WIDE: kinds.pop()} if kinds in ({"bfloat16"}, {"float16"}) else {})
