"""Declares a setting once, as a dataclass field that carries its help, bounds and parser."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args

from kvxfer.util import checks

T = TypeVar("T")
Field = dataclasses.Field[Any]
TEXTS = tuple[str, ...]
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def setting(
    default: T | Callable[[], T],
    help: str,
    *,
    choices: Collection[object] = (),
    low: float = 0,
    high: int = 2**31 - 1,
    metavar: str | None = None,
    parser: Callable[[str], T] | None = None,
    flag: bool = True,
    exclusive: bool = False,
    names_path: bool = False,
    created: bool = False,
) -> T:
    """Declare a field of a `Settings` class.

    A number must be at least `low`, and an integer at most `high`. `parser` reads text, where the
    field's type is not enough. Without `flag`, commands have no flag, variable or key for it.
    Of a class's `exclusive` fields a command takes one: the first that its strongest source has.
    `names_path` marks text that may be a path, and `created` a path that the command makes.
    """
    about = {"help": help, "choices": choices, "low": low, "high": high}
    about |= {"metavar": metavar, "parser": parser, "flag": flag, "exclusive": exclusive}
    about |= {"names_path": names_path, "created": created}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=about)
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. Making one raises ValueError, naming a field that is out of bounds."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, _check(field, field.name, value))


def parse(field: Field, source: str, value: Any) -> Any:
    """Read the value of a flag, a variable or a key. A ValueError names it as `source`."""
    kind, choices = kind_of(field), field.metadata["choices"]
    if kind == TEXTS:
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    # Through text, so that a file's 1.5 or true is no more an integer than a flag's.
    text = (",".join(map(str, value)) if isinstance(value, list) else str(value)).strip()
    if choices:
        options = {dashed(str(choice)).lower(): choice for choice in choices}
        if (key := dashed(text).lower()) in options:
            return options[key]
        names = list(map(str, choices))
        hint = nearest(text, names)
        raise ValueError(f"{source} must be one of {', '.join(names)}, not {value!r}{hint}")
    if kind is bool:
        return truth(value, source)
    if kind in (int, float):
        with suppress(ValueError):
            value = (field.metadata["parser"] or kind)(text)
        _check(field, source, value)
        return min(value, checks.FOREVER) if kind is float else value
    if not text:
        raise ValueError(f"{source} must be given a value, not {value!r}")
    return (field.metadata["parser"] or (path if kind is Path else str))(text)


def truth(value: object, source: str = "it") -> bool:
    if (text := str(value).strip().lower()) not in _TRUE + _FALSE:
        raise ValueError(f"{source} must be true or false, not {value!r}")
    return text in _TRUE


def path(text: str) -> Path:
    return Path(text).expanduser()


def kind_of(field: Field) -> Any:
    """The field's type, without its `| None`."""
    if isinstance(field.type, UnionType):
        return next(kind for kind in get_args(field.type) if kind is not NoneType)
    return field.type


def variable(field: Field) -> str:
    return f"KVXFER_{field.name.upper()}"


def dashed(name: str) -> str:
    return name.replace("_", "-")


def nearest(text: str, options: Iterable[str], cutoff: float = 0.4) -> str:
    """The end of an error message that suggests an option, or "" if none is close."""
    by_key = {option.lower(): option for option in options}
    close = difflib.get_close_matches(text.lower(), by_key, n=1, cutoff=cutoff)
    return f"; did you mean {by_key[close[0]]!r}?" if close else ""


def _check(field: Field, name: str, value: Any) -> Any:
    """Return the value as a built-in type."""
    kind, about = kind_of(field), field.metadata
    if about["choices"]:
        return checks.choice(name, value, about["choices"])
    if kind is int:
        return checks.integer(name, value, about["low"], about["high"])
    if kind is bool:
        if value is None:  # which could be meant as the default, and must not turn a check off
            raise ValueError(f"{name} must be True or False, not None")
        return checks.flag(name, value)
    if kind is float:
        value = checks.plain(value)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and about["low"] <= value < math.inf):
            raise ValueError(f"{name} must be a number from {about['low']} upwards, not {value!r}")
    return value
