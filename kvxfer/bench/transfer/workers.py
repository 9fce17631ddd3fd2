"""A `Side` in a process of its own, where a library that hangs or crashes can be ended."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from kvxfer import SetupError
from kvxfer.bench.transfer.limits import Limits
from kvxfer.bench.transfer.own import Crowd, Own
from kvxfer.bench.transfer.peers import Mooncake, Nixl
from kvxfer.bench.transfer.side import Place, Side
from kvxfer.daemon.ranks import may_use_gpu
from kvxfer.errors import printable

SIDES: dict[str, Callable[[Place], Side]] = {
    "kvxfer": Own,
    "checksum": partial(Own, checksum=True),
    "crowd": Crowd,
    "limits": Limits,
    "nixl": Nixl,
    "nixl-threads": partial(Nixl, threads=4),
    "mooncake": Mooncake,
}
_PR_SET_PDEATHSIG = 1


class Handle:
    """Calls a side's methods. `post` and `result` let several sides work at once."""

    def post(self, method: str, *arguments: Any) -> None:
        raise NotImplementedError

    def result(self) -> Any:
        """Return the result of the call that was posted. Any failure is a SetupError."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def call(self, method: str, *arguments: Any) -> Any:
        self.post(method, *arguments)
        return self.result()


class Worker(Handle):
    def __init__(self, kind: str, place: Place) -> None:
        # Every worker is forked from one process, which has paid for the imports.
        context = multiprocessing.get_context("forkserver")
        gpu = may_use_gpu(place.link.device, place.link.transport)
        context.set_forkserver_preload([__name__, "torch"] if gpu else [__name__])
        self._pipe, theirs = context.Pipe()
        self._timeout = place.link.timeout
        self._name = f"the {'source' if place.sending else 'destination'}"
        self._process = context.Process(target=_work, args=(kind, place, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def post(self, method: str, *arguments: Any) -> None:
        try:
            self._pipe.send((method, arguments))
        except OSError:
            raise self._died() from None

    def result(self) -> Any:
        try:
            if not self._pipe.poll(self._timeout):
                self._process.kill()
                raise SetupError(f"{self._name} did not answer in {self._timeout:g} s")
            failure, result = self._pipe.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if failure:
            raise SetupError(f"at {self._name}, {failure}")
        return result

    def close(self) -> None:
        self._pipe.close()
        self._process.join(2)
        self._process.kill()
        self._process.join()

    def _died(self) -> SetupError:
        self._process.join(2)
        return SetupError(f"{self._name} ended with status {self._process.exitcode}")


def _work(kind: str, place: Place, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(2, 1)  # libraries log to stdout, where the results go
    side = None
    reply: tuple[str | None, Any]
    try:
        while True:
            method, arguments = pipe.recv()
            try:
                side = side or SIDES[kind](place)
                reply = None, getattr(side, method)(*arguments)
            except Exception as error:
                reply = printable(str(error) or repr(error), 1000), None
            pipe.send(reply)
    except (EOFError, OSError):
        if side:
            side.close()
    os._exit(0)  # other libraries may take seconds to unwind
