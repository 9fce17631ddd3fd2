"""Decode's search for the workers behind a request's prefill address."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from kvxfer.control.address import format_address, parse_address
from kvxfer.errors import printable
from kvxfer.integrations.common import bootstrap
from kvxfer.integrations.common.bootstrap import Engine
from kvxfer.integrations.common.settings import EngineSettings

FRESH = 1.0
"""Seconds for which an answer serves. No engine restarts, on other ports, in less."""
MAX_QUERIES = 256
Engines = dict[str, Engine]


class Directory:
    """Never blocks its one calling thread, which is the engine's scheduler.

    connected: says that a connection to a worker is open. Its server cannot have restarted then,
        so an answer that lists the worker stays fresh.
    on_found: gets each engine that is found, on any thread.
    """

    def __init__(
        self,
        settings: EngineSettings,
        connected: Callable[[str], bool] = lambda _: False,
        on_found: Callable[[Engine], object] = lambda _: None,
    ) -> None:
        self._settings, self._connected = settings, connected
        self._on_found = on_found
        self._queries: dict[tuple[str, int], tuple[float, Future[Engines]]] = {}

    def find(self, host: str, port: int, engine: str | int) -> Future[Engine]:
        """Return an engine with its workers' addresses, or a ValueError that says why not.

        A number, modulo the count of data-parallel ranks, stands for the engine of that rank.
        """
        found: Future[Engine] = Future()

        def fail(error: Exception) -> None:
            where = format_address(host, port)
            found.set_exception(ValueError(f"prefill at {where}: {printable(error)}"))

        def settle(query: Future[Engines]) -> None:
            try:
                found.set_result(self._engine(query.result(), engine))
            except (OSError, ValueError) as error:
                fail(error)
            else:
                self._on_found(found.result())

        try:
            self._check(host)
            self._ask(host, port).add_done_callback(settle)
        except (OSError, ValueError) as error:
            fail(error)
        return found

    def _ask(self, host: str, port: int) -> Future[Engines]:
        now = time.monotonic()
        if not ((known := self._queries.get((host, port))) and self._is_fresh(*known, now)):
            self._queries = {k: v for k, v in self._queries.items() if self._is_fresh(*v, now)}
            if (
                sum(now - at < FRESH or not q.done() for at, q in self._queries.values())
                >= MAX_QUERIES
            ):
                raise ValueError("too many other prefills are being asked")
            query: Future[Engines] = Future()
            self._queries[host, port] = now, query
            threading.Thread(
                target=_run, args=(query, host, port), name="kvxfer-query", daemon=True
            ).start()
        return self._queries[host, port][1]

    def _is_fresh(self, asked: float, query: Future[Engines], now: float) -> bool:
        if not query.done() or query.exception():
            return not query.done()
        workers = (each.workers[0] for each in query.result().values())
        return now - asked < FRESH or any(map(self._connected, workers))

    def _engine(self, engines: Engines, engine: str | int) -> Engine:
        if isinstance(engine, int):
            ranks = sum(bootstrap.engine_id(rank) in engines for rank in range(len(engines)))
            engine = bootstrap.engine_id(engine % max(ranks, 1))
        if engine not in engines:
            raise ValueError(f"it has no engine {engine}")
        for worker in engines[engine].workers:
            self._check(parse_address(worker)[0])
        return engines[engine]

    def _check(self, host: str) -> None:
        if not self._settings.may_dial(host):
            raise ValueError(f"decode may not dial {host}: list it in prefill_hosts")


def _run(query: Future[Engines], host: str, port: int) -> None:
    try:
        query.set_result(bootstrap.query(host, port))
    except (OSError, ValueError) as error:
        query.set_exception(error)
