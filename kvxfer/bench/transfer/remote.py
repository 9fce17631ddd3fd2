"""Destinations on another host. Its server starts a worker for each authenticated caller."""

import logging
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from prometheus_client import CollectorRegistry

from kvxfer import CacheSpec, KVCache, Receiver, SetupError
from kvxfer.bench.transfer.side import Place
from kvxfer.bench.transfer.workers import SIDES, Handle, Worker
from kvxfer.control.address import parse_address, resolve
from kvxfer.control.remote import Call, Caller, serve
from kvxfer.errors import printable
from kvxfer.settings import EndpointSettings
from kvxfer.util import checks

log = logging.getLogger(__name__)
_METHODS = ("open", "keep_layers", "prepare", "expect", "check", "count", "listen", "stream")
_MARK = CacheSpec(1, 1, 1, 1, "uint8", model="kvxfer bench serve")


class RemoteWorker(Handle):
    def __init__(self, kind: str, to: str, link: EndpointSettings) -> None:
        self._to, self._timeout = to, link.timeout + 5
        self._caller = Caller(to, link.secret_file, link.connect_timeout)
        if self._caller.spec.model != _MARK.model:
            self._caller.close()
            raise ValueError(f"--to {to} is not a `kvxfer bench serve`")
        self._thread = ThreadPoolExecutor(1)
        self._about = {"kind": kind, "host": resolve(parse_address(to)[0])}
        self._about |= {"transport": link.transport, "device": link.device}

    def post(self, method: str, *arguments: Any) -> None:
        body = self._about | {"method": method, "arguments": arguments}
        self._reply: Future[Any] = self._thread.submit(self._caller.call, body, self._timeout)

    def result(self) -> Any:
        failure, result = self._reply.result()
        if failure:
            raise SetupError(f"{self._to}: {printable(failure, 1000)}")
        return result

    def close(self) -> None:
        self._caller.close()
        self._thread.shutdown()


def serve_destinations(listen: str, link: EndpointSettings, stop: threading.Event) -> None:
    """Answer one call at a time until `stop`. Callers choose a transport or device left at auto."""
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
    workers: dict[str, Worker] = {}

    def answer(peer: str, body: dict[str, Any]) -> Any:
        checks.choice("kind", body["kind"], SIDES)
        checks.choice("method", body["method"], _METHODS)
        if peer not in workers:
            theirs = {n: body[n] for n in ("transport", "device") if getattr(link, n) == "auto"}
            place = Place(False, replace(link, **theirs), parse_address(listen)[0], body["host"])
            workers[peer] = Worker(body["kind"], place)
        return workers[peer].call(body["method"], *body["arguments"])

    options: dict[str, Any] = {"insecure": link.insecure, "registry": CollectorRegistry()}
    with Receiver(KVCache.allocate(_MARK, 1), listen, "tcp", link.secret_file, **options) as door:
        serve(door, calls.put)
        log.info("listening on %s", door.address)
        while not stop.is_set():
            try:
                call = calls.get(timeout=0.25)
            except queue.Empty:
                continue
            if call.body is not None:
                try:
                    call.reply([None, answer(call.peer, call.body)])
                except (SetupError, ValueError, KeyError, TypeError) as error:
                    call.reply([str(error), None])
            elif worker := workers.pop(call.peer, None):
                worker.close()
    for worker in workers.values():
        worker.close()
