"""One program, as its daemon sees it."""

import logging
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kvxfer.api.receiver import check_expect
from kvxfer.api.sender import check_send
from kvxfer.attached import unix
from kvxfer.attached.owned_blocks import Ids, OwnedBlocks
from kvxfer.control.local_connection import LocalConnection
from kvxfer.daemon.allocator import Table
from kvxfer.endpoint.transfer import Transfer
from kvxfer.errors import SetupError, TransferError, printable
from kvxfer.plan.tables import tables_from_wire
from kvxfer.protocol.wire import Message, check_payload, error_fields
from kvxfer.util import checks

if TYPE_CHECKING:
    from kvxfer.daemon.server import Server

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Live:
    transfer: Transfer
    blocks: Ids
    gate: int | None = None


class Session:
    """Acts on a program's messages, under the end's lock.

    A program checks its own calls, so a wrong message is a breach, and ends its session. Its blocks
    and slots return once its transfers have ended and it can write no more: because it has said
    `leave`, which it does with its GPU idle, or because its process is gone.
    """

    def __init__(self, server: "Server", connection: socket.socket, pid: int) -> None:
        self.attached = False
        self._server, self._pid = server, pid
        self._end: Any = server.end
        self._reactor, self._allocator = server.reactor, server.node.allocator
        self._pool = server.node.cache.memory.placement
        self._holdings = OwnedBlocks(self._pool)
        self._slots: list[range] = []
        self._live: dict[str, _Live] = {}
        self._waiting: dict[Future[list[Table]], TransferError] = {}  # with why each would fail
        self._error: TransferError | None = None
        self._said_bye = self._harmless = False
        self._handlers: dict[str, Callable[[Message], None]] = {
            "attach": self._on_first,
            "status": self._on_first,
        }
        self._line = LocalConnection(self._reactor, connection, self, self._pool.on_gpu)

    def describe(self) -> dict[str, Any]:
        return {
            "pid": self._pid,
            "state": "leaving" if self._error else "attached",
            "blocks": len(self._holdings.blocks),
            "transfers": len(self._live),
        }

    def drain(self) -> None:
        if self.attached:
            self._line.send({"type": "draining"})
        self._stop_waiting(TransferError("closed", "the daemon is draining"))

    def close(self, error: TransferError) -> None:
        """Once no transfer is live."""
        self._say_bye(self._error or error)
        self._line.close()
        self._server.sessions.discard(self)

    # For the line.

    def received(self, message: Message) -> None:
        if message["type"] == "leave":
            self._harmless = True
            self._stop(TransferError("closed", "the program closed its client"))
        elif self._line.clogged:
            self._stop(TransferError("limit", "the program has stopped reading from its daemon"))
        elif not self._error:
            self._handlers[message["type"]](message)

    def garbled(self, error: Exception) -> None:
        if not self._error:
            why = f"the daemon refused a message of process {self._pid}: {printable(repr(error))}"
            log.warning("%s", why)
            self._stop(TransferError("protocol", why))

    def hung_up(self) -> None:
        if self.attached and not self._error:
            log.warning("process %d has died, with %d transfers", self._pid, len(self._live))
        self._stop(TransferError("cancelled", "the program that it belongs to has died"))

    def gone(self) -> None:
        self._harmless = True
        self._settle()

    # The end of a session.

    def _stop(self, error: TransferError) -> None:
        if not self._error:
            self._error = error
            self._stop_waiting(error)
            for live in list(self._live.values()):
                self._end._cancel(live.transfer, error)
        self._settle()

    def _settle(self) -> None:
        if not self._error or self._live:
            return
        self._say_bye(self._error)
        if (self._harmless or not self.attached) and self in self._server.sessions:
            self.close(self._error)
            self._server.free_slots += self._slots
            self._allocator.free(self._holdings.blocks)

    def _say_bye(self, error: TransferError) -> None:
        """Promise that the daemon touches none of the program's blocks any more."""
        if self.attached and not self._said_bye:
            self._said_bye = True
            self._line.send({"type": "bye", **error_fields(error)})

    # Requests that have an answer.

    def _on_first(self, message: Message) -> None:
        kind, sending = message["type"], self._server.node.role == "prefill"
        self._handlers = {}
        try:
            if message["version"] != unix.VERSION:
                raise SetupError("it runs another release of kvxfer")
            if kind == "status":
                return self._line.answer({"type": kind, "status": self._server.node.status()})
            if self._end.draining:
                raise SetupError("it is draining")
            with ExitStack() as stack:
                welcome, descriptors = self._server.welcome(stack)
                slots = self._grant_slots() if sending else None
                self._line.answer(welcome | {"type": kind, "slots": slots}, descriptors)
        except (SetupError, TransferError, OSError) as error:
            return self._line.answer({"type": "refused", "message": str(error)})
        self.attached = True
        names = ["allocate", "free", "connect", "status", "cancel", "renew", "reject"]
        names += ["slots", "send", "extend", "payload"] if sending else ["offers", "expect", "pass"]
        self._handlers = {name: getattr(self, f"_on_{name}") for name in names}
        log.debug("process %d has attached", self._pid)

    def _reply(self, request: Message, result: Any) -> None:
        reply = {"type": "reply", "call": request["call"], "to": request["type"]}
        fields = error_fields(result) if isinstance(result, TransferError) else {"result": result}
        self._line.send(reply | fields)

    def _on_status(self, request: Message) -> None:
        self._reply(request, self._server.node.status())

    def _on_offers(self, request: Message) -> None:
        self._reply(request, self._end.offers())

    def _on_connect(self, request: Message) -> None:
        def connect(address: str, timeout: float) -> None:
            try:
                result = self._end.connect(address, timeout)
            except TransferError as error:
                result = error
            with self._reactor:
                self._reply(request, result)

        work = partial(connect, request["address"], request["seconds"])
        self._reactor.loop.run_in_executor(None, work)  # type: ignore[unused-coroutine]

    def _on_slots(self, request: Message) -> None:
        try:
            self._reply(request, self._grant_slots())
        except TransferError as error:
            self._reply(request, error)

    def _grant_slots(self) -> tuple[int, int]:
        if not self._server.free_slots:
            raise TransferError("limit", "the daemon has too many programs, or sends in flight")
        self._slots.append(slots := self._server.free_slots.pop())
        return slots.start, slots.stop

    def _on_allocate(self, request: Message) -> None:
        count, seconds = checks.integer("count", request["count"], 1), request["seconds"]
        if self._end.draining:
            return self._reply(request, TransferError("closed", "the daemon is draining"))
        if tables := self._allocator.take([count]):
            return self._give(request, tables[0])
        if not seconds:
            return self._reply(request, self._full(count, 0))

        def expire() -> None:
            if granted in self._waiting:
                self._waiting[granted] = self._full(count, seconds)
                granted.cancel()

        def decided(_: object) -> None:  # under the lock, as is all that frees or cancels
            error = self._waiting.pop(granted)
            self._reactor.soon(timer.cancel)
            if granted.cancelled():
                self._reply(request, error)
            else:
                self._give(request, granted.result()[0])

        timer = self._reactor.loop.call_later(seconds, self._reactor.guarded, expire)
        granted = self._allocator.reserve([count])
        self._waiting[granted] = self._full(count, seconds)
        granted.add_done_callback(decided)

    def _give(self, request: Message, blocks: Table) -> None:
        self._holdings.add(blocks)
        self._reply(request, blocks.tolist())

    def _full(self, count: int, seconds: float) -> TransferError:
        pool = self._allocator
        waited = f" after {seconds:g} s" if seconds else ""
        ahead = ", but earlier requests wait for them" if pool.free_blocks >= count else ""
        return TransferError(
            "limit",
            f"the pool is full{waited}: {count} blocks were asked for, and {pool.free_blocks} of"
            f" its {pool.num_blocks} are free{ahead}",
        )

    def _stop_waiting(self, error: TransferError) -> None:
        for granted in reversed(list(self._waiting)):  # or the next would be let in
            if granted in self._waiting:
                self._waiting[granted] = error
                granted.cancel()

    # Messages that have none.

    def _on_free(self, message: Message) -> None:
        blocks = self._holdings.check_free(message["blocks"])
        self._holdings.remove(blocks)
        self._allocator.free(blocks)

    def _on_send(self, message: Message) -> None:
        id, to, tables, *more = message["arguments"]
        call = check_send(self._pool, bool(self._end.address), id, to or None, _read(tables), *more)
        blocks = self._holdings.check_tables(call.tables, call.num_tokens, 0, call.upto)
        slot = checks.integer("slot", message["slot"], 0)
        generation = checks.integer("generation", message["generation"], 0, 2**64 - 1)
        if not any(slot in slots for slots in self._slots):
            raise ValueError(f"slot {slot} is not this program's")
        self._begin(id, partial(self._end._send, call, (slot, generation)), blocks)

    def _on_expect(self, message: Message) -> None:
        id, tables, *more, source = message["arguments"]
        call = check_expect(self._pool, True, id, _read(tables), *more, source or None)
        count = call.num_tokens
        blocks = self._holdings.check_tables(call.tables, count, call.skip, count)
        gate = next(self._end._gate_tickets) if message["gated"] else None
        self._begin(id, partial(self._end._expect, call, gate), blocks, gate)

    def _begin(
        self, id: str, start: Callable[[], Transfer], blocks: Ids, gate: int | None = None
    ) -> None:
        if id in self._live:
            raise ValueError(f"the transfer id {id!r} is in use")
        try:
            self._end._life.check_id(id)
        except ValueError as error:  # by another program, which this one cannot know
            taken = TransferError("duplicate", str(error))
            return self._line.send({"type": "ended", "id": id, **error_fields(taken)})
        transfer = start()
        self._holdings.use(blocks)
        self._live[id] = _Live(transfer, blocks, gate)
        transfer.add_done_callback(partial(self._reactor.guarded, self._ended))

    def _ended(self, transfer: Transfer) -> None:
        live = self._live.pop(transfer.id)
        self._holdings.stop_using(live.blocks)
        if live.gate is not None:
            self._end._gate_passed(live.gate)  # only so that it is forgotten
        message: Message = {"type": "ended", "id": transfer.id}
        message["facts"] = transfer.nbytes, transfer.transport, transfer.payload, transfer.spans
        self._line.send(message | error_fields(transfer.error) if transfer.error else message)
        self._settle()

    def _on_pass(self, message: Message) -> None:
        if (live := self._live.get(message["id"])) and live.gate is not None:
            self._end._gate_passed(live.gate)

    def _on_extend(self, message: Message) -> None:
        live = self._live.get(message["id"])
        if not live or not (send := self._end._attempt_of(live.transfer)) or send.error:
            return
        upto = checks.integer("upto", message["upto"], send.upto + 1, send.num_tokens)
        tables = tables_from_wire(self._pool, message["blocks"], send.num_tokens, 0, upto)
        blocks = self._holdings.check_tables(tables, send.num_tokens, 0, upto)
        self._holdings.stop_using(live.blocks)
        self._holdings.use(blocks)
        live.blocks = blocks
        self._end._life.extend(send, tables, upto)

    def _on_payload(self, message: Message) -> None:
        check_payload(message["payload"])
        if live := self._live.get(message["id"]):
            self._end._set_payload(live.transfer, message["payload"])

    def _on_cancel(self, message: Message) -> None:
        if live := self._live.get(message["id"]):
            live.transfer.cancel()

    def _on_renew(self, message: Message) -> None:
        if live := self._live.get(message["id"]):
            live.transfer.renew(message["seconds"])

    def _on_reject(self, message: Message) -> None:
        id, source = message["id"], message["source"]
        attempt = self._end._life.live.get(id)
        if id in self._live or not (attempt and attempt.transfer):  # never another program's
            self._end.reject(id, message["why"], **{"source": source} if source else {})


def _read(tables: dict[str, bytes]) -> dict[str, Any]:
    return {name: np.frombuffer(raw, "<i4") for name, raw in tables.items()}
