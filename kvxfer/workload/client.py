"""Decode's side of one prefill client's workload. `RemoteDecode` makes these calls."""

import concurrent.futures
import contextlib
import logging
import math
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvxfer import Receiver, Transfer, TransferError
from kvxfer.control.rpc import Call
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.node import Node
from kvxfer.util import checks
from kvxfer.workload.messages import Check, Generate, Prompt, Reserve
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.prefixes import Prefixes
from kvxfer.workload.results import Arrivals, Report

if TYPE_CHECKING:
    from kvxfer.workload.llama import Llama

log = logging.getLogger(__name__)
MAX_QUEUED_CALLS = 16


@dataclass
class Shared:
    """What all clients of a daemon use."""

    node: Node
    receiver: Receiver
    arrivals: Arrivals
    pattern: Pattern
    model: "Llama | None"
    prefixes: Prefixes | None
    model_lock: threading.Lock = field(default_factory=threading.Lock)
    running: set["Client"] = field(default_factory=set)
    """A client stays here after it has left, until it has freed its blocks."""


class Client:
    """Answers calls in order on a thread of its own, so that a slow one delays no other client."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._node = shared, shared.node
        self._calls: queue.SimpleQueue[Call[Any] | None] = queue.SimpleQueue()
        self._gone: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._tables: list[Table] = []
        self._transfers: list[Transfer] = []
        self._num_tokens = self._cached = self._limit = 0
        self._prompt: list[int] = []
        shared.running.add(self)
        threading.Thread(target=self._run, name="kvxfer-client", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._tables)

    def submit(self, call: Call[Any]) -> None:
        if self._calls.qsize() >= MAX_QUEUED_CALLS:
            raise TransferError("limit", f"more than {MAX_QUEUED_CALLS} calls at once")
        self._calls.put(call)

    def leave(self) -> None:
        """Stop, and free this client's blocks as soon as that is safe."""
        self._gone.set_result(None)
        self._calls.put(None)
        for transfer in list(self._transfers):
            transfer.cancel()

    def _run(self) -> None:
        while (call := self._calls.get()) and not self._gone.done():
            try:
                call.reply(HANDLERS[type(call.request)](self, call.request))
            except Exception as error:
                self._release()
                call.fail(error)
        self._release()
        self._shared.running.discard(self)

    def reserve(self, request: Reserve) -> None:
        self._begin(request.num_tokens)
        self._allocate([self._blocks(self._num_tokens)] * len(request.ids), request)
        for table in self._tables:
            self._shared.pattern.poison(table)
        for id, table in zip(request.ids, self._tables, strict=True):
            self._expect(id, table, request.timeout)

    def check(self, request: Check) -> str | None:
        self._wait()
        wrong = None
        for transfer, table in zip(self._transfers, self._tables, strict=True):
            if problem := self._shared.pattern.check(transfer.id, table, self._num_tokens):
                log.error("%s", problem, extra={"transfer": transfer.id})
                wrong = wrong or problem
        self._finish(request.seconds, wrong, {})
        return wrong

    def prompt(self, request: Prompt) -> int:
        self._model()
        self._begin(len(request.tokens))
        self._prompt, self._limit = request.tokens, request.max_new_tokens
        count = self._blocks(self._num_tokens + self._limit)
        prefixes, fits = self._shared.prefixes, count <= self._node.allocator.num_blocks
        if prefixes and fits and (hit := prefixes.take(self._prompt, count, request.pattern)):
            self._tables, self._cached = [hit[0]], hit[1]
        else:
            self._allocate([count], request)
        self._expect(request.id, self._tables[0], request.timeout)
        return self._cached

    def generate(self, request: Generate) -> Report:
        self._wait()
        model, cache, (table,) = self._model(), self._node.cache, self._tables
        wrong = None
        if model.digest(cache, table, self._cached, self._num_tokens) != request.digest:
            wrong = f"the cache of {self._transfers[0].id!r} is not what was sent"
        tokens: list[int] = []
        steps = model.generate(cache, table, self._num_tokens, request.first_token, self._limit)
        while not self._gone.done():
            with self._shared.model_lock:  # a step at a time, so that clients take turns
                token = next(steps, None)
            if token is None:
                break
            tokens.append(token)
        if self._shared.prefixes and not wrong:
            self._shared.prefixes.remember(self._prompt, table)
        self._finish(request.seconds, wrong, {"token_ids": tokens, "text": model.decode(tokens)})
        return {"token_ids": tokens, "wrong": wrong}

    def _model(self) -> "Llama":
        if self._shared.model is None:
            raise TransferError("mismatch", "it was started without --model")
        return self._shared.model

    def _blocks(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self._node.cache.spec.block_size)

    def _begin(self, num_tokens: int) -> None:
        self._release()
        self._refuse_if_draining()
        self._num_tokens, self._cached = num_tokens, 0

    def _refuse_if_draining(self) -> None:
        if self._node.stop.is_set():
            raise TransferError("closed", "it is draining")

    def _allocate(self, counts: list[int], request: Reserve | Prompt) -> None:
        timeout = checks.seconds("timeout", request.timeout)
        granted = self._node.allocator.reserve(counts, request.pattern)
        concurrent.futures.wait([granted, self._gone], timeout, "FIRST_COMPLETED")
        if granted.cancel():
            raise TransferError("expired", f"{sum(counts)} blocks were not free in {timeout:g} s")
        self._tables = granted.result()
        self._refuse_if_draining()

    def _expect(self, id: str, table: Table, timeout: float) -> None:
        expect = self._shared.receiver.expect
        self._transfers.append(expect(id, table, self._num_tokens, self._cached, timeout))

    def _wait(self) -> None:
        if not self._transfers:
            raise ValueError("nothing is reserved")
        for transfer in self._transfers:
            transfer.wait()

    def _finish(self, seconds: float | None, wrong: str | None, more: Report) -> None:
        seconds = None if seconds is None else checks.seconds("seconds", seconds)
        self._shared.arrivals.add(self._transfers, seconds)
        self._shared.arrivals.checked(not wrong, more)
        self._release()

    def _release(self) -> None:
        for transfer in self._transfers:
            transfer.cancel()
        for transfer in self._transfers:
            with contextlib.suppress(TransferError):
                transfer.wait()
        for table in self._tables:
            self._node.allocator.free(table)
        self._tables, self._transfers = [], []


HANDLERS: dict[type, Callable[[Client, Any], Any]] = {
    Reserve: Client.reserve,
    Check: Client.check,
    Prompt: Client.prompt,
    Generate: Client.generate,
}
