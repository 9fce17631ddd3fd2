"""The workload's half of a decode daemon: it sizes the pool, registers its calls, and reports."""

import concurrent.futures
import contextlib
import logging
import math
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kvxfer import Transfer, TransferError
from kvxfer.control.rpc import Call, RpcServer
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.decode import Decode
from kvxfer.daemon.geometry import pool_spec
from kvxfer.daemon.node import Node
from kvxfer.daemon.settings import DECODE_BLOCKS
from kvxfer.util import checks
from kvxfer.workload.messages import Abandon, Check, CheckPoison, Gather, Generate, Prompt, Reserve
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.prefixes import Prefixes
from kvxfer.workload.rendezvous import Rendezvous
from kvxfer.workload.results import Arrivals, Report
from kvxfer.workload.settings import DecodeRunSettings

if TYPE_CHECKING:
    from kvxfer.workload.llama import Llama

log = logging.getLogger(__name__)
MAX_QUEUED_CALLS = 16


class Checker:
    """Listens from construction on. `run` serves until `node.stop`, drains, and reports.

    With `request_tokens`, the length of its only client's requests, the pool defaults to what that
    workload needs.
    """

    def __init__(
        self, node: Node, settings: DecodeRunSettings, request_tokens: int | None = None
    ) -> None:
        spec, model = pool_spec(node), None
        tokens, at_once = request_tokens, 2 * settings.num_queries
        if settings.model:
            from kvxfer.workload.llama import Llama

            model = Llama(settings.model, spec, node.device)
            spec, limit = model.spec, settings.max_new_tokens
            lengths = [len(model.encode(text, limit)) + limit for text in settings.prompt]
            tokens, at_once = max(lengths, default=1), len(lengths)
        blocks = (
            math.ceil(tokens / spec.block_size) if tokens else settings.blocks_per_transfer or 1
        )
        node.allocate(spec, at_once * blocks if request_tokens else DECODE_BLOCKS, blocks)
        self.node, self.pattern, self.arrivals = node, Pattern(node.cache), Arrivals()
        self.model, self.model_lock = model, threading.Lock()
        self.prefixes = Prefixes(node.allocator, spec.block_size) if settings.prefix_cache else None
        self.daemon = Decode(node, settings, lambda each: self.arrivals.add([each], each.seconds))
        self.running: set[Client] = set()  # with those that have left, until their blocks are free
        self._clients: dict[str, Client] = {}  # those that are connected
        self._rendezvous = Rendezvous()
        calls = RpcServer()
        calls.on(Gather, self._rendezvous.gather)
        for kind in HANDLERS:
            calls.on(kind, self._on_call)
        calls.on_leave(self._on_leave)
        self.daemon.serve(calls)

    def run(self) -> Report:
        self.daemon.run(self.running)
        return self.arrivals.report(self.node.cache)

    def _on_call(self, call: Call[Any]) -> None:
        if call.peer not in self._clients:
            self._clients[call.peer] = Client(self)
            self.daemon.served = True
        self._clients[call.peer].submit(call)

    def _on_leave(self, peer: str) -> None:
        self._rendezvous.leave(peer)
        if client := self._clients.pop(peer, None):
            client.leave()


class Client:
    """Answers calls in order on a thread of its own, so that a slow one delays no other client."""

    def __init__(self, checker: Checker) -> None:
        self._checker, self._node = checker, checker.node
        self._calls: queue.SimpleQueue[Call[Any] | None] = queue.SimpleQueue()
        self._gone: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._tables: list[Table] = []
        self._transfers: list[Transfer] = []
        self._num_tokens = self._cached = self._limit = 0
        self._prompt: list[int] = []
        checker.running.add(self)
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
        self._checker.running.discard(self)

    def reserve(self, request: Reserve) -> None:
        self._begin(request.num_tokens)
        self._allocate([self._blocks(self._num_tokens)] * len(request.ids), request)
        for table in self._tables:
            self._checker.pattern.poison(table)
        for id, table in zip(request.ids, self._tables, strict=True):
            self._expect(id, table, request.timeout)

    def check(self, request: Check) -> str | None:
        wrong, pattern = None, self._checker.pattern
        if not self._transfers:
            raise ValueError("nothing is reserved")
        for transfer, table in zip(self._transfers, self._tables, strict=True):
            if problem := pattern.check(transfer.id, table, self._num_tokens, after=self._wait):
                log.error("%s", problem, extra={"transfer": transfer.id})
                wrong = wrong or problem
        self._finish(request.seconds, wrong, {})
        return wrong

    def abandon(self, request: Abandon) -> None:
        self._cancel()
        for table in self._tables:
            self._checker.pattern.poison(table)

    def check_poison(self, request: CheckPoison) -> str | None:
        intact = all(map(self._checker.pattern.is_poison, self._tables))
        self._release()
        return None if intact else "blocks were written after their transfer had been cancelled"

    def prompt(self, request: Prompt) -> int:
        self._model()
        self._begin(len(request.tokens))
        self._prompt, self._limit = request.tokens, request.max_new_tokens
        count = self._blocks(self._num_tokens + self._limit)
        prefixes, fits = self._checker.prefixes, count <= self._node.allocator.num_blocks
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
            with self._checker.model_lock:  # a step at a time, so that clients take turns
                token = next(steps, None)
            if token is None:
                break
            tokens.append(token)
        if self._checker.prefixes and not wrong:
            self._checker.prefixes.remember(self._prompt, table)
        self._finish(request.seconds, wrong, {"token_ids": tokens, "text": model.decode(tokens)})
        return {"token_ids": tokens, "wrong": wrong}

    def _model(self) -> "Llama":
        if self._checker.model is None:
            raise TransferError("mismatch", "it was started without --model")
        return self._checker.model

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
        receiver, count = self._checker.daemon.receiver, self._num_tokens
        transfer = receiver.expect(id, table, count, skip_tokens=self._cached, timeout=timeout)
        self._transfers.append(transfer)

    def _wait(self) -> None:
        if not self._transfers:
            raise ValueError("nothing is reserved")
        for transfer in self._transfers:
            transfer.wait()

    def _finish(self, seconds: float | None, wrong: str | None, more: Report) -> None:
        seconds = None if seconds is None else checks.seconds("seconds", seconds)
        self._checker.arrivals.add(self._transfers, seconds)
        self._checker.arrivals.checked(not wrong, more)
        self._release()

    def _cancel(self) -> None:
        for transfer in self._transfers:
            transfer.cancel()
        for transfer in self._transfers:
            with contextlib.suppress(TransferError):
                transfer.wait()

    def _release(self) -> None:
        self._cancel()
        for table in self._tables:
            self._node.allocator.free(table)
        self._tables, self._transfers = [], []


HANDLERS: dict[type, Callable[[Client, Any], Any]] = {
    Reserve: Client.reserve,
    Check: Client.check,
    Abandon: Client.abandon,
    CheckPoison: Client.check_poison,
    Prompt: Client.prompt,
    Generate: Client.generate,
}
