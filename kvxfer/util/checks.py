"""Argument checks shared by the public calls. Each raises ValueError, naming the argument."""

import math
import operator
import threading
from collections.abc import Collection
from numbers import Real
from typing import Any

from kvxfer.util.limits import MAX_ID_CHARS

FOREVER = 1e9  # seconds; any longer time must still fit a message


def integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if type(value) is int and low <= value <= high:
        return value
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return float(min(value, FOREVER))


def transfer_id(value: Any) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_CHARS:
        raise ValueError(
            f"a transfer's id must be 1 to {MAX_ID_CHARS} characters, not {value!r:.80}"
        )
    value.encode()  # a lone surrogate raises a ValueError too


def choice(name: str, value: Any, options: Collection[object]) -> None:
    if value not in tuple(options):
        raise ValueError(f"{name} must be one of {', '.join(map(str, options))}, not {value!r}")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def patience(value: Any) -> float:
    """A `timeout` of a wait. None is no limit, and one that has run out is 0."""
    if value is None:
        return threading.TIMEOUT_MAX
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"timeout must be a number of seconds or None, not {value!r}")
    return min(max(float(value), 0), threading.TIMEOUT_MAX)
