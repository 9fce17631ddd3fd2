"""Both daemons, every rank a process of this host."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import fields
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from kvxfer import SetupError
from kvxfer.daemon.node import Node
from kvxfer.daemon.ranks import Rank, may_use_gpu
from kvxfer.daemon.settings import REFERENCE
from kvxfer.daemon.trace import write_trace
from kvxfer.errors import FAILURES
from kvxfer.workload.checker import Checker
from kvxfer.workload.prefill import check_workload, run_prefill
from kvxfer.workload.results import Progress, Report
from kvxfer.workload.settings import DecodeRunSettings, LoopbackSettings, PrefillRunSettings

S = TypeVar("S", DecodeRunSettings, PrefillRunSettings)
_PR_SET_PDEATHSIG = 1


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

    def serve(node: Node, pipe: Connection) -> None:
        check_workload(settings)
        checker = Checker(node, decode, settings.request_blocks * block_size)
        pipe.send(checker.daemon.receiver.address)
        checker.run()

    children: list[_Child] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        decodes = _start(decode, serve, children)
        to = ",".join(_receive(decodes))
        prefill = _side(PrefillRunSettings, "prefill", settings, to=to, block_size=block_size)
        prefills = _start(prefill, lambda node, _: run_prefill(node, prefill, progress), children)
        for number in handlers:
            signal.signal(number, lambda *_: _stop(prefills))
        results = _receive(prefills, decodes)
        _stop(decodes)
        results += _receive(decodes)
    finally:
        for child in children:
            child.process.kill()
            child.process.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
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


class _Child:
    """Sends its result and its trace, or its exception, down a pipe."""

    def __init__(self, node: Node, work: Callable[[Node, Connection], Any]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        arguments = node, work, theirs, os.getpid()
        self.process = context.Process(target=self._main, name=node.name, args=arguments)
        self.process.start()
        theirs.close()

    @staticmethod
    def _main(
        node: Node, work: Callable[[Node, Connection], Any], pipe: Connection, parent: int
    ) -> None:
        os.setpgid(0, 0)  # Ctrl-C goes to the parent, which stops prefill before decode
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
        try:
            with node:
                try:
                    result = work(node, pipe)
                except FAILURES as error:
                    # Before closing, which makes the others fail for a lesser reason.
                    return pipe.send(error)
            pipe.send((result, list(node.trace.spans) if node.trace else []))
        except (ValueError, SetupError) as error:
            pipe.send(error)
        except KeyboardInterrupt:
            pass


def _start(
    settings: S, work: Callable[[Node, Connection], Any], children: list[_Child]
) -> list[_Child]:
    size = settings.tp or 1
    for number in range(size):
        children.append(_Child(Node(settings, Rank(number, size, number, "loopback")), work))
    return children[-size:]


def _stop(children: Sequence[_Child]) -> None:
    for child in children:
        child.process.terminate()


def _receive(children: Sequence[_Child], watched: Sequence[_Child] = ()) -> list[Any]:
    """Return one message from each child. The watched ones must stay alive meanwhile."""
    messages: dict[_Child, Any] = {}
    while len(messages) < len(children):
        pending = [child for child in (*watched, *children) if child not in messages]
        ready = wait([child.pipe for child in pending])
        child = next(child for child in pending if child.pipe in ready)
        try:
            message = child.pipe.recv()
        except EOFError:
            message = None
        if isinstance(message, Exception):
            raise message
        if message is None or child in watched:
            child.process.join(10)
            status = child.process.exitcode
            raise SetupError(f"{child.process.name} ended early, with status {status}")
        messages[child] = message
    return [messages[child] for child in children]
