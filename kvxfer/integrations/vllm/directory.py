"""Decode's search for the workers behind a request's prefill address."""

import threading
import time
from concurrent.futures import Future

from kvxfer.control.address import format_address, parse_address
from kvxfer.errors import printable
from kvxfer.integrations.vllm import bootstrap
from kvxfer.integrations.vllm.settings import Settings

FRESH = 1.0
"""Seconds for which an answer serves. No engine restarts, on other ports, in less."""
MAX_QUERIES = 256
Engines = dict[str, list[str]]


class Directory:
    """Never blocks its one calling thread, which is vLLM's scheduler."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._queries: dict[tuple[str, int], tuple[float, Future[Engines]]] = {}

    def find(self, host: str, port: int, engine: str) -> Future[list[str]]:
        """Return the addresses of an engine's workers, or a ValueError that says why not."""
        found: Future[list[str]] = Future()

        def fail(error: Exception) -> None:
            where = format_address(host, port)
            found.set_exception(ValueError(f"prefill at {where}: {printable(error)}"))

        def settle(query: Future[Engines]) -> None:
            try:
                found.set_result(self._workers(query.result(), engine))
            except (OSError, ValueError) as error:
                fail(error)

        try:
            self._check(host)
            self._ask(host, port).add_done_callback(settle)
        except (OSError, ValueError) as error:
            fail(error)
        return found

    def _ask(self, host: str, port: int) -> Future[Engines]:
        now = time.monotonic()
        self._queries = {
            key: (asked, query)
            for key, (asked, query) in self._queries.items()
            if not query.done() or (now - asked < FRESH and not query.exception())
        }
        if (host, port) not in self._queries:
            if len(self._queries) >= MAX_QUERIES:
                raise ValueError("too many other prefills are being asked")
            query: Future[Engines] = Future()
            self._queries[host, port] = now, query
            threading.Thread(
                target=_run, args=(query, host, port), name="kvxfer-query", daemon=True
            ).start()
        return self._queries[host, port][1]

    def _workers(self, engines: Engines, engine: str) -> list[str]:
        if engine not in engines:
            raise ValueError(f"it has no engine {engine}")
        for worker in engines[engine]:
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
