"""Arguments that are easy to mix up: they still work by position, but with a warning."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def also_by_position(*names: str) -> Callable[[F], F]:
    """Show these keyword arguments in place of a function's `*unnamed`, which it gives to `named`.

    A wrapper would cost every call time, and be one more place to be interrupted in.
    """

    def show(function: F) -> F:
        signature = inspect.signature(function)
        shown = [
            each.replace(kind=each.POSITIONAL_OR_KEYWORD) if each.name in names else each
            for each in signature.parameters.values()
            if each.kind is not each.VAR_POSITIONAL
        ]
        function.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        return function

    return show


def named(function: Callable[..., Any], unnamed: tuple[Any, ...], **keywords: Any) -> list[Any]:
    """Return the values of `keywords`, of which the first ones were passed as `unnamed`."""
    call, names = function.__name__, list(keywords)[: len(unnamed)]
    if len(unnamed) > len(keywords):
        raise TypeError(f"{call}() got too many positional arguments")
    for name in names:
        if keywords[name] is not inspect.signature(function).parameters[name].default:
            raise TypeError(f"{call}() got multiple values for argument {name!r}")
    written = ", ".join(f"{name}={value!r:.40}" for name, value in zip(names, unnamed, strict=True))
    warnings.warn(
        f"write {call}(..., {written}): after num_tokens, `send` takes timeout but `expect` takes "
        "skip_tokens, and a number given to the wrong one can leave tokens unwritten",
        stacklevel=3,
    )
    return [*unnamed, *list(keywords.values())[len(unnamed) :]]
