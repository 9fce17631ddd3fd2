"""An object in a child process, where whatever hangs or crashes can be ended."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kvxfer.util.forks import close_in_children

Errors = tuple[type[Exception], ...]
_PR_SET_PDEATHSIG = 1


class Child:
    """Holds `make()`, from the first call on. It dies with the thread that started it.

    A child that has died, or is silent for `timeout` seconds, gives a ChildProcessError with its
    `name`. An exception that is not `passed_on` ends it. `start` is multiprocessing's method.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[], Any],
        start: str = "spawn",
        timeout: float | None = None,
        passed_on: Errors = (Exception,),
    ) -> None:
        self.name, self._timeout = name, timeout
        context: Any = multiprocessing.get_context(start)
        self.pipe, theirs = context.Pipe()
        close_in_children(self.pipe.fileno())  # or a forked child would never see it close
        parent = None if start == "forkserver" else os.getpid()
        arguments = make, theirs, parent, passed_on
        self.process = context.Process(target=_serve, name=name, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def call(self, method: str, /, *arguments: Any) -> Any:
        self.post(method, *arguments)
        return self.result()

    def post(self, method: str, /, *arguments: Any) -> None:
        """Begin a call, so that several children can work at once."""
        with suppress(ConnectionError):  # `result` says that it has died
            self.pipe.send((method, arguments, {}))

    def result(self) -> Any:
        """Return what the call that was posted returned, or raise what it raised."""
        if not self.pipe.poll(self._timeout):
            self.process.kill()
            raise ChildProcessError(f"{self.name} did not answer in {self._timeout:g} s")
        try:
            result, error = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(10)
            status = self.process.exitcode
            raise ChildProcessError(f"{self.name} ended early, with status {status}") from None
        if error:
            raise error
        return result

    def close(self, patience: float = 2) -> None:
        """Have the child call its object's `close`, and kill it after `patience` seconds."""
        self.pipe.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join()


def _serve(
    make: Callable[[], Any], pipe: Connection, parent: int | None, passed_on: Errors
) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent and os.getppid() != parent:
        return
    target = None
    try:
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            while True:
                method, arguments, options = pipe.recv()
                try:
                    target = target or make()
                    pipe.send((getattr(target, method)(*arguments, **options), None))
                except passed_on as error:
                    pipe.send((None, _portable(error)))
    finally:
        if target:
            target.close()


def _portable(error: Exception) -> Exception:
    """A copy that survives pickling, which another library's exception may not."""
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = ChildProcessError(str(error) or repr(error))
    error.add_note(traceback.format_exc())
    return error
