"""Both daemons, every rank a process of this host."""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from multiprocessing.connection import wait
from typing import Any, TypeVar

from kvxfer.daemon.node import Node
from kvxfer.daemon.ranks import Rank, may_use_gpu
from kvxfer.daemon.settings import REFERENCE
from kvxfer.daemon.trace import Span, write_trace
from kvxfer.errors import FAILURES
from kvxfer.util.process import Child
from kvxfer.workload.checker import Checker
from kvxfer.workload.prefill import check_workload, run_prefill
from kvxfer.workload.results import Progress, Report
from kvxfer.workload.settings import DecodeRunSettings, LoopbackSettings, PrefillRunSettings

S = TypeVar("S", DecodeRunSettings, PrefillRunSettings)


def run_loopback(settings: LoopbackSettings, progress: Progress) -> Report:
    """Return prefill's report, or raise the first failure of any process.

    This forks, so call it from a process that has started neither threads nor CUDA.
    """
    if not may_use_gpu(settings.device, settings.transport):
        # Import once for all children. With a GPU, importing might start CUDA before the fork.
        check_workload(settings)
        if settings.model:
            import kvxfer.workload.llama  # noqa: F401
    if settings.trace:
        write_trace(settings.trace, ())  # a bad path should fail now
    block_size = settings.prefill_block_size or settings.block_size or REFERENCE.block_size
    decode = _side(DecodeRunSettings, "decode", settings, listen="127.0.0.1:0")
    with ExitStack() as stack:

        def start(side: DecodeRunSettings | PrefillRunSettings) -> list[Child]:
            children, size = [], side.tp or 1
            for number in range(size):
                node = Node(side, Rank(number, size, number, "loopback"))
                make = partial(_Daemon, node, progress)
                children.append(Child(node.name, make, "fork", passed_on=FAILURES))
                stack.callback(children[-1].close, 0)
            return children

        decodes = start(decode)
        _post(decodes, "listen", settings, settings.request_blocks * block_size)
        to = ",".join(_results(decodes))
        _post(decodes, "decode")
        prefills = start(
            _side(PrefillRunSettings, "prefill", settings, to=to, block_size=block_size)
        )
        _post(prefills, "prefill")
        for number in signal.SIGTERM, signal.SIGINT:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: _stop(prefills)))
        results = _results(prefills, decodes)
        _stop(decodes)
        results += _results(decodes)
    if settings.trace:
        write_trace(settings.trace, (span for _, spans in results for span in spans))
    report: Report = results[0][0]
    return report


def _side(kind: type[S], role: str, settings: LoopbackSettings, **more: Any) -> S:
    values = {f.name: getattr(settings, f.name) for f in fields(kind) if hasattr(settings, f.name)}
    for name in ("tp", "block_size", "layout"):
        values[name] = getattr(settings, f"{role}_{name}") or values[name]
    if role == "prefill":
        values["layout"] = values["layout"] or ("NHD" if settings.model else REFERENCE.layout)
        values |= {"advertise": None, "data_port": 0}
    return kind(**values | more)


class _Daemon:
    """One rank. A failure leaves it open, as closing makes the others fail for a lesser reason."""

    def __init__(self, node: Node, progress: Progress) -> None:
        os.setpgid(0, 0)  # Ctrl-C goes to the parent, which stops prefill before decode
        self._node, self.progress = node.__enter__(), progress
        self._settings: Any = node.settings

    def listen(self, workload: LoopbackSettings, request_tokens: int) -> str | None:
        check_workload(workload)
        self._checker = Checker(self._node, self._settings, request_tokens)
        return self._checker.daemon.receiver.address

    def decode(self) -> tuple[Report, list[Span]]:
        return self._finish(self._checker.run())

    def prefill(self) -> tuple[Report, list[Span]]:
        return self._finish(run_prefill(self._node, self._settings, self.progress))

    def close(self) -> None:
        self._node.close()

    def _finish(self, report: Report) -> tuple[Report, list[Span]]:
        self.close()
        return report, list(self._node.trace.spans) if self._node.trace else []


def _post(children: Sequence[Child], method: str, *arguments: Any) -> None:
    for child in children:
        child.post(method, *arguments)


def _stop(children: Sequence[Child]) -> None:
    for child in children:
        child.process.terminate()


def _results(children: Sequence[Child], watched: Sequence[Child] = ()) -> list[Any]:
    """Return each child's result, or raise the first failure. The watched ones must go on."""
    results: dict[Child, Any] = {}
    while len(results) < len(children):
        pending = [child for child in (*watched, *children) if child not in results]
        ready = wait([child.pipe for child in pending])
        child = next(child for child in pending if child.pipe in ready)
        results[child] = child.result()
        if child in watched:
            raise ChildProcessError(f"{child.name} was stopped early")
    return [results[child] for child in children]
