"""Destinations on another host. Its server starts a worker for each authenticated caller."""

import logging
import queue
import threading
from dataclasses import replace
from typing import Any

from prometheus_client import CollectorRegistry

from kvxfer import CacheSpec, KVCache, Receiver, SetupError, TransferError
from kvxfer.api.view import endpoint_of
from kvxfer.bench.transfer.side import Place
from kvxfer.bench.transfer.workers import SIDES, Worker
from kvxfer.control.address import parse_address, resolve
from kvxfer.control.remote import RemoteEndpoint
from kvxfer.control.rpc import Call, Request, RpcServer
from kvxfer.errors import printable
from kvxfer.settings import EndpointSettings
from kvxfer.util import checks

log = logging.getLogger(__name__)
_METHODS = ("open", "keep_layers", "prepare", "expect", "check", "count", "listen", "stream")
_MARK = CacheSpec(1, 1, 1, 1, "uint8", model="kvxfer bench serve")


class Invoke(Request, tag=False):
    """Call a method of the caller's destination, which the first call makes. It has no `op`."""

    kind: str
    host: str
    transport: str
    device: str
    method: str
    arguments: list[Any]

    @staticmethod
    def write_reply(result: Any, error: TransferError | None) -> Any:
        return [error and error.message, result]

    @staticmethod
    def read_reply(body: Any, address: str) -> Any:
        failure, result = body
        if failure:
            raise SetupError(f"{address}: {printable(failure, 1000)}")
        return result


class RemoteWorker:
    """Stands in for a `Worker`. It has no `post`, which only sources need."""

    def __init__(self, kind: str, to: str, settings: EndpointSettings) -> None:
        self._timeout = settings.timeout + 5
        self._remote = RemoteEndpoint(to, settings.secret_file, settings.connect_timeout)
        if self._remote.spec.model != _MARK.model:
            self._remote.close()
            raise ValueError(f"--to {to} is not a `kvxfer bench serve`")
        self._about = kind, resolve(parse_address(to)[0]), settings.transport, settings.device

    def call(self, method: str, /, *arguments: Any) -> Any:
        return self._remote.call(Invoke(*self._about, method, list(arguments)), self._timeout)

    def close(self) -> None:
        self._remote.close()


def serve_destinations(listen: str, settings: EndpointSettings, stop: threading.Event) -> None:
    """Answer one call at a time until `stop`. Callers choose a transport or device left at auto."""
    inbox: queue.SimpleQueue[Call[Invoke] | str] = queue.SimpleQueue()  # or a peer that has left
    workers: dict[str, Worker] = {}

    def invoke(peer: str, request: Invoke) -> Any:
        checks.choice("kind", request.kind, SIDES)
        checks.choice("method", request.method, _METHODS)
        if peer not in workers:
            left_open = (
                name for name in ("transport", "device") if getattr(settings, name) == "auto"
            )
            chosen = replace(settings, **{name: getattr(request, name) for name in left_open})
            place = Place(False, chosen, parse_address(listen)[0], request.host)
            workers[peer] = Worker(request.kind, place)
        return workers[peer].call(request.method, *request.arguments)

    calls = RpcServer(refusal="this is `kvxfer bench serve`, and no daemon")
    calls.on(Invoke, inbox.put)
    calls.on_leave(inbox.put)
    options: dict[str, Any] = {"insecure": settings.insecure, "registry": CollectorRegistry()}
    with Receiver(
        KVCache.allocate(_MARK, 1), listen, "tcp", settings.secret_file, **options
    ) as door:
        endpoint_of(door).serve(calls)
        log.info("listening on %s", door.address)
        while not stop.is_set():
            try:
                call = inbox.get(timeout=0.25)
            except queue.Empty:
                continue
            if isinstance(call, Call):
                try:
                    call.reply(invoke(call.peer, call.request))
                except (SetupError, ValueError) as error:
                    call.fail(TransferError("rejected", str(error)))
            elif worker := workers.pop(call, None):
                worker.close()
    for worker in workers.values():
        worker.close()
