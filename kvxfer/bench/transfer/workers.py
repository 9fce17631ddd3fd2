"""A `Side` in a process of its own, where a library that hangs or crashes can be ended."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from kvxfer import SetupError
from kvxfer.bench.transfer.limits import Limits
from kvxfer.bench.transfer.own import Crowd, Own
from kvxfer.bench.transfer.peers import Mooncake, Nixl
from kvxfer.bench.transfer.prompts import Prompts
from kvxfer.bench.transfer.ranks import Rank
from kvxfer.bench.transfer.replay import Replay
from kvxfer.bench.transfer.side import Place, Side
from kvxfer.daemon.ranks import may_use_gpu
from kvxfer.errors import printable
from kvxfer.util.process import Child

SIDES: dict[str, Callable[[Place], Side]] = {
    "kvxfer": Own,
    "checksum": partial(Own, checksum=True),
    "crowd": Crowd,
    "prompts": Prompts,
    "rank": Rank,
    "replay": Replay,
    "limits": Limits,
    "nixl": Nixl,
    "nixl-threads": partial(Nixl, threads=4),
    "mooncake": Mooncake,
}


class Worker(Child):
    """Any failure of a call is a SetupError."""

    def __init__(self, kind: str, place: Place) -> None:
        # Every worker is forked from one process, which has paid for the imports.
        gpu = may_use_gpu(place.settings.device, place.settings.transport)
        multiprocessing.set_forkserver_preload([__name__, "torch"] if gpu else [__name__])
        name = f"the {'source' if place.sending else 'destination'}"
        super().__init__(name, partial(_make, kind, place), "forkserver", place.settings.timeout)

    def result(self) -> Any:
        try:
            return super().result()
        except Exception as error:
            where = "" if isinstance(error, ChildProcessError) else f"at {self.name}, "
            raise SetupError(where + printable(str(error) or repr(error), 1000)) from error


def _make(kind: str, place: Place) -> Side:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # libraries log to stdout, where the results go
    return SIDES[kind](place)
