"""The path of every call: check and plan once for a set of shapes, then only launch."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kvxfer.kernels import _checks
from kvxfer.kernels._launcher import signature, use_tensor_type

T = TypeVar("T")
Tensors = tuple[Tensor | None, ...]
Run = Callable[[Tensors, tuple[float, ...]], None]
"""Does a planned call, given its tensors and its float arguments."""

_PLANS_KEPT = 1024

use_tensor_type(Tensor)


class Operator:
    """One kernel call, whose results go into tensors that the caller passes.

    `planner(*tensors, *options, alignment=)` checks the arguments and returns the `Run` for all
    calls with those shapes, strides, dtypes, devices and options. It must keep no tensor. Index
    tensors come first; `alignment` is what the addresses from `data_from` on share, up to 16.
    The `floats` are no part of a plan, so they may differ from layer to layer at no cost. A planner
    or a twin may take several tensors as one NamedTuple, and those may be `Tensor | None`.
    """

    def __init__(
        self,
        name: str,
        planner: Callable[..., Run],
        *,
        data_from: str,
        writes: Sequence[str],
        floats: Sequence[str] = (),
    ) -> None:
        parameters = inspect.signature(planner).parameters.values()
        self._kinds = {name: kind for p in parameters for name, kind in _tensor_kinds(p).items()}
        self._data_from = list(self._kinds).index(data_from)
        self._planner = _flattened(planner)
        self._writes = writes
        self._plans: dict[tuple[bytes | None, tuple[Any, ...]], Run] = {}

        options = [
            f"{'SymInt' if p.annotation is int else p.annotation.__name__} {p.name}"
            for p in parameters
            if not _tensor_kinds(p) and p.kind is not p.KEYWORD_ONLY
        ]
        self._op = self._register(name, options, floats)

    def __call__(
        self,
        tensors: Tensors,
        options: tuple[Any, ...] = (),
        floats: tuple[float, ...] = (),
    ) -> None:
        # torch's dispatcher costs more than our launch, so only the compiler goes through it.
        if is_compiling():
            self._op(*tensors, *options, *floats)
        else:
            self._run(tensors, options, floats)

    def _run(self, tensors: Tensors, options: tuple[Any, ...], floats: tuple[float, ...]) -> None:
        key = signature(tensors, self._data_from), options
        run = self._plans.get(key)
        if run is None:
            run = self._plan(tensors, options)
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            if key[0] is not None:
                self._plans[key] = run
        run(tensors, floats)

    def _plan(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Run:
        named = {
            name: tensor
            for (name, kind), tensor in zip(self._kinds.items(), tensors, strict=True)
            if tensor is not None or kind is Tensor
        }
        _checks.same_device(named)
        for name in filter(named.__contains__, self._writes):
            _checks.writable(name, named[name])
        alignment = math.gcd(16, *(tensor.data_ptr() for tensor in tensors[self._data_from :]))
        return self._planner(*tensors, *options, alignment=alignment)

    def _register(self, name: str, options: list[str], floats: Sequence[str]) -> Any:
        tensors = [
            f"Tensor{f'(a{i}!)' * (arg in self._writes)}{'?' * (kind is not Tensor)} {arg}"
            for i, (arg, kind) in enumerate(self._kinds.items())
        ]
        schema = ", ".join([*tensors, *options, *(f"float {arg}" for arg in floats)])
        first, last = len(tensors), len(tensors) + len(options)

        def run(*args: Any) -> None:
            self._run(args[:first], args[first:last], args[last:])

        torch.library.custom_op(
            f"kvxfer::{name}", run, mutates_args=self._writes, schema=f"({schema}) -> ()"
        )
        return getattr(torch.ops.kvxfer, name).default


def on_cpu(twin: Callable[..., None]) -> Run:
    """The `Run` that calls `twin(*tensors, *floats)`."""
    twin = _flattened(twin)

    def run(tensors: Tensors, floats: tuple[float, ...]) -> None:
        with torch.no_grad():
            twin(*tensors, *floats)

    return run


def nothing(*_: object) -> None:
    """The `Run` of an empty batch."""


def _tensor_kinds(parameter: inspect.Parameter) -> dict[str, object]:
    kind = parameter.annotation
    if kind is Tensor:
        return {parameter.name: kind}
    return inspect.get_annotations(kind) if hasattr(kind, "_fields") else {}


def _flattened(function: Callable[..., T]) -> Callable[..., T]:
    """Return `function`, taking the fields of its NamedTuple parameter one by one."""
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        if (end := at + len(_tensor_kinds(parameter))) > at + 1:
            group = parameter.annotation
            return lambda *a, **named: function(*a[:at], group(*a[at:end]), *a[end:], **named)
    return function
