"""Says which of an engine's settings to change, where a mismatch names one of a spec's fields."""

import re
from collections.abc import Mapping

from kvxfer.errors import TransferError


def with_advice(advice: Mapping[str, str], error: TransferError) -> str:
    """`advice` is by a pattern for the error's message. The first that is found counts."""
    for pattern, words in advice.items() if error.reason == "mismatch" else ():
        if re.search(pattern, error.message):
            return f"{error}. {words}."
    return str(error)
