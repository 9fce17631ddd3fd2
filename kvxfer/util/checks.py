"""Argument checks shared by the public calls. Each raises ValueError, naming the argument.

Each returns the value as a built-in type, which is what messages and native code can take.
"""

import math
import operator
import threading
from collections.abc import Collection
from contextlib import suppress
from numbers import Real
from typing import Any, TypeVar

from kvxfer.util.limits import MAX_ID_CHARS

T = TypeVar("T")
FOREVER = 1e9  # seconds; any longer time must still fit a message
_NUMBERS: Any = (int, float, Real)  # the first two are quicker to test for


def plain(value: Any) -> Any:
    """Return a numpy or torch scalar as Python's own, and anything else as it is."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, (str, bytes)):
        with suppress(AttributeError, RuntimeError):  # a tensor may have no data
            return value.item()
    return value


def integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if type(value) is int and low <= value <= high:
        return value
    try:
        number = operator.index(value := plain(value))
    except (TypeError, RuntimeError):
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return number


def seconds(name: str, value: Any) -> float:
    if (type(value) is int or type(value) is float) and 0 < value < FOREVER:
        return float(value)
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, _NUMBERS) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return float(min(value, FOREVER))


def flag(name: str, value: Any) -> bool:
    """0, 1 and None count too, but no text: "false" would be true."""
    if value is True or value is False:
        return value
    if (value := plain(value)) is not None and not (isinstance(value, int) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r:.80}")
    return bool(value)


def text(name: str, value: Any, shortest: int = 0, longest: int = 4096) -> str:
    if not isinstance(value, str) or not shortest <= len(value) <= longest:
        raise ValueError(f"{name} must be {shortest} to {longest} characters, not {value!r:.80}")
    try:
        value.encode()
    except UnicodeError:
        raise ValueError(f"{name} has a lone surrogate: {value!r:.80}") from None
    return value if type(value) is str else str.__str__(value)


def transfer_id(value: Any) -> str:
    if type(value) is str and value.isascii() and 0 < len(value) <= MAX_ID_CHARS:
        return value
    return text("a transfer's id", value, 1, MAX_ID_CHARS)


def sequence(name: str, values: Any) -> tuple[Any, ...]:
    try:
        return tuple(values)
    except TypeError:
        raise ValueError(f"{name} must be a sequence, not {values!r:.80}") from None


def choice(name: str, value: Any, options: Collection[T]) -> T:
    """Return the option that equals the value."""
    value = plain(value)
    for option in () if getattr(value, "ndim", 0) else options:
        if option == value:
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(str, options))}, not {value!r}")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be callable, not {value!r:.80}")


def patience(value: Any) -> float:
    """A `timeout` of a wait. None is no limit, and one that has run out is 0."""
    if value is None:
        return threading.TIMEOUT_MAX
    if not isinstance(value := plain(value), _NUMBERS) or value != value:  # NaN
        raise ValueError(f"timeout must be a number of seconds or None, not {value!r}")
    return float(min(max(value, 0), threading.TIMEOUT_MAX))
