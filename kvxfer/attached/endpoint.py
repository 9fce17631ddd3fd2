"""A program's side of the line: its transfers, its blocks and its place in the stream."""

import atexit
import itertools
import logging
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvxfer.api.receiver import ExpectCall
from kvxfer.api.sender import SendCall
from kvxfer.attached.owned_blocks import Ids, OwnedBlocks
from kvxfer.attached.pool import finish_work
from kvxfer.attached.unix import Greeting
from kvxfer.cache.hostmem import Mapping
from kvxfer.cache.memory import Memory
from kvxfer.control.local_connection import LocalConnection
from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.publishing import Announcing
from kvxfer.endpoint.transfer import Transfer
from kvxfer.errors import TransferError
from kvxfer.gpu.device import open_device, stream_getter
from kvxfer.native import EventKind, _core
from kvxfer.plan.segments import Table
from kvxfer.plan.tables import Blocks, Reservations, tables_to_wire
from kvxfer.protocol.wire import Message
from kvxfer.transport.progress_table import view_board
from kvxfer.util.limits import MAX_TRANSFERS, REMEMBERED

log = logging.getLogger("kvxfer")
PATIENCE_SECONDS = 10.0
"""For an answer that the daemon gives at once."""


@dataclass(slots=True)
class _Live:
    transfer: Transfer
    blocks: Ids
    send: SendCall | None = None
    reserved: list[Table] = field(default_factory=list)
    called_at: float = field(default_factory=time.monotonic)
    cancelled: bool = False


class Attachment:
    """The owner of a client's transfers. It keeps no pool mapped, so that only tensors do.

    A transfer ends here only on the daemon's word, or once the daemon's process is gone.
    """

    def __init__(self, path: Path, hello: Greeting, memory: Memory, board: list[Mapping]) -> None:
        self.refusal: TransferError | None = None
        """Once set, no new transfer starts."""
        self.failure: TransferError | None = None
        """Once set, the daemon is asked nothing more."""
        self.finished: deque[Transfer] = deque(maxlen=REMEMBERED)
        self._path, self._pid, self._gpu = path, os.getpid(), memory.gpu
        self._closed = False
        self._over = threading.Event()
        self._live: dict[str, _Live] = {}
        self._used_ids: OrderedDict[str, None] = OrderedDict()
        self._numbers = itertools.count(1)
        self._calls: dict[int, Future[Any]] = {}
        self._gates: dict[int, Message] = {}  # sent when the stream gets there
        self._frees: dict[int, threading.Event] = {}  # those gates that hold blocks back
        pool = memory.placement
        self._holdings, self._reservations = OwnedBlocks(pool), Reservations(pool)
        self._outbox, self._stream = _core.EventQueue(), stream_getter(memory.gpu)
        device = None if memory.gpu is None else open_device(memory.gpu)
        self._watcher = _core.StreamWatcher(device, self._outbox)
        self._board = board  # mapped for as long as any transfer can announce
        if board:
            view = view_board(board[0], board[1], len(pool.spec.held_layers))
            slots = range(*hello.answer["slots"])
            self._announcing = Announcing(view, slots, pool, self._watcher, self._stream)
            self._announce = self._announcing.announce
        # Not on the control thread, where a callback could never hear the answer to its own call.
        self._callbacks = ThreadPoolExecutor(1, "kvxfer-callbacks")
        self._reactor = reactor = Reactor(self.garbled)
        with reactor:
            self._line = LocalConnection(
                reactor, hello.connection, self, pool.on_gpu, hello.unpacker
            )
        reactor.soon(reactor.loop.add_reader, self._outbox.fd, reactor.guarded, self._read_reports)
        atexit.register(self.close)

    # For the client.

    def call(self, kind: str, wait: float = 0, **fields: Any) -> Any:
        """Return the daemon's answer, which may take it `wait` seconds, or raise TransferError."""
        if os.getpid() != self._pid:
            raise ValueError("a client does not survive a fork: attach again in the child")
        answer: Future[Any] = Future()
        with self._reactor:
            if error := self.failure or self._clog():
                raise TransferError(error.reason, error.message)
            self._calls[number := next(self._numbers)] = answer
            self._line.send({"type": kind, "call": number, **fields})
        try:
            return answer.result(min(wait + PATIENCE_SECONDS, threading.TIMEOUT_MAX))
        except TimeoutError:
            pass
        finally:
            with self._reactor:
                self._calls.pop(number, None)
        if answer.done():  # at the last moment
            return answer.result()
        raise TransferError("expired", f"the daemon at {self._path} does not answer")

    def tell(self, kind: str, **fields: Any) -> None:
        """Send what may be lost on a daemon that has stopped reading: deadlines then take over."""
        with self._reactor:
            if not (self.failure or self._line.clogged):
                self._line.send({"type": kind, **fields})

    def allocate(self, count: int, seconds: float) -> Any:
        with self._reactor:
            held_back = list(self._frees.values())
        try:
            return self.call("allocate", seconds, count=count, seconds=seconds)
        except TransferError as error:
            if seconds or error.reason != "limit" or not held_back:
                raise
        # What this program has freed must count, though its stream is not there yet.
        deadline = time.monotonic() + PATIENCE_SECONDS
        for passed in held_back:
            passed.wait(deadline - time.monotonic())
        return self.call("allocate", count=count, seconds=0.0)

    def free(self, blocks: Any) -> None:
        with self._reactor:
            ids = self._holdings.check_free(blocks)
            if not self.failure:
                # The next owner is on another stream, so ours must be past the blocks first.
                message = {"type": "free", "blocks": ids.tolist()}
                if gate := self._gate(message):
                    self._frees[gate] = threading.Event()
                else:
                    self._line.send(message)
            self._holdings.remove(ids)

    def send(self, call: SendCall) -> Transfer:
        error = None
        while True:
            with self._reactor:
                self._check_id(call.id)
                blocks = self._holdings.check_tables(call.tables, call.num_tokens, 0, call.upto)
                if error := error or self._no_room():
                    return self._begin(
                        _Live(Transfer(call.id, self, _core.ProgressSlot()), blocks), error
                    )
                if not self._announcing.exhausted:
                    lease = self._announcing.open(call.upto)
                    arguments = call.id, call.to, tables_to_wire(call.tables), *call[3:]
                    slot = {"slot": lease.slot, "generation": lease.generation}
                    self._line.send({"type": "send", "arguments": arguments, **slot})
                    return self._begin(_Live(Transfer(call.id, self, lease), blocks, call))
            try:
                self.call("slots")
            except TransferError as refusal:
                error = TransferError(refusal.reason, refusal.message)

    def expect(self, call: ExpectCall) -> Transfer:
        with self._reactor:
            self._check_id(call.id)
            count, error = call.num_tokens, self._no_room()
            blocks = self._holdings.check_tables(call.tables, count, call.skip, count)
            reserved = self._reservations.reserve(call.tables, count, call.skip)
            if not error:
                try:
                    gated = bool(self._gate({"type": "pass", "id": call.id}))
                except BaseException:
                    self._reservations.release(reserved)
                    raise
                arguments = call.id, tables_to_wire(call.tables), *call[2:]
                self._line.send({"type": "expect", "arguments": arguments, "gated": gated})
            return self._begin(_Live(Transfer(call.id, self), blocks, None, reserved), error)

    def refuse_new(self, error: TransferError) -> list[Transfer]:
        """Return the transfers in flight."""
        with self._reactor:
            self.refusal = self.refusal or error
            return [live.transfer for live in self._live.values()]

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has none of our threads
        error = TransferError("closed", "the client was closed")
        with self._reactor:
            first, self._closed = not self._closed, True
            self._fail(error)
        if first:
            # After `leave` the blocks and slots are another program's.
            finish_work(self._gpu)
            self._watcher.stop()
            with self._reactor:
                self._line.send({"type": "leave"})
            self._over.wait(PATIENCE_SECONDS)
            with self._reactor:
                self._end_all()
                self._reactor.stop(self._release)
        self._reactor.join()
        atexit.unregister(self.close)

    # For transfers.

    def _cancel(self, transfer: Transfer) -> None:
        with self._reactor:
            if (live := self._live_of(transfer)) and not live.cancelled:
                live.cancelled = True
                self._line.send({"type": "cancel", "id": transfer.id})

    def _renew(self, transfer: Transfer, seconds: float) -> None:
        self.tell("renew", id=transfer.id, seconds=seconds)

    def _extend(self, transfer: Transfer, blocks: Blocks, upto: int) -> None:
        with self._reactor:
            live, lease = self._live_of(transfer), transfer._lease
            if not (live and live.send and lease and lease.is_open) or live.cancelled:
                return
            count, before = live.send.num_tokens, lease.upto
            tables = self._announcing.next_chunk(transfer, live.send.tables, blocks, count, upto)
            try:
                used = self._holdings.check_tables(tables, count, 0, lease.upto)
            except ValueError:
                lease.upto = before
                raise
            self._holdings.stop_using(live.blocks)
            self._holdings.use(used)
            live.blocks, live.send = used, live.send._replace(tables=tables)
            chunk = {"blocks": tables_to_wire(tables), "upto": lease.upto}
            self._line.send({"type": "extend", "id": transfer.id, **chunk})

    def _set_payload(self, transfer: Transfer, payload: bytes) -> None:
        with self._reactor:
            if (live := self._live_of(transfer)) and live.send:
                if not live.send.has_payload:
                    raise ValueError("set_payload is for a send with has_payload=True, and once")
                live.send = live.send._replace(has_payload=False)
                self._line.send({"type": "payload", "id": transfer.id, "payload": payload})

    # For the line.

    def received(self, message: Message) -> None:
        kind = message["type"]
        error = (
            TransferError(message["reason"], message["message"]) if "reason" in message else None
        )
        if kind == "ended":
            if live := self._live.get(message["id"]):
                transfer = live.transfer
                if facts := message.get("facts"):
                    transfer.nbytes, transfer.transport, transfer.payload, spans = facts
                    transfer.spans = [tuple(span) for span in spans] or ()
                self._end(live, error)
        elif kind == "reply":
            self._answered(message, error)
        elif kind == "draining":
            self.refusal = self.refusal or TransferError("closed", "the daemon is draining")
        elif kind == "bye" and error:
            self._fail(error)
            self._end_all()

    def garbled(self, error: BaseException) -> None:
        log.error("a background thread failed", exc_info=error)
        self._fail(TransferError("internal", f"a background thread failed: {error!r}"))
        for live in self._live.values():
            self._cancel(live.transfer)

    def hung_up(self) -> None:
        self._fail(TransferError("peer_lost", f"the daemon at {self._path} has died"))

    def gone(self) -> None:
        self._end_all()

    # Under the lock.

    def _check_id(self, transfer_id: str) -> None:
        if transfer_id in self._live:
            raise ValueError(f"the transfer id {transfer_id!r} is in use")
        if transfer_id in self._used_ids:
            raise ValueError(f"the transfer id {transfer_id!r} was used; a retry takes a new one")

    def _no_room(self) -> TransferError | None:
        if len(self._live) >= MAX_TRANSFERS:
            return TransferError("limit", f"an end has at most {MAX_TRANSFERS} transfers at once")
        return self.refusal or self._clog()

    def _clog(self) -> TransferError | None:
        if self._line.clogged:
            return TransferError("limit", f"the daemon at {self._path} has stopped reading")
        return None

    def _live_of(self, transfer: Transfer) -> _Live | None:
        live = self._live.get(transfer.id)
        return live if live and live.transfer is transfer else None

    def _gate(self, message: Message) -> int:
        """Return 0 if the current stream is idle. Otherwise send the message once it is here."""
        if self._watcher.gate(self._stream(), ticket := next(self._numbers)):
            return 0
        self._gates[ticket] = message
        return ticket

    def _read_reports(self) -> None:
        for report, _, ticket, text in self._outbox.take():
            if report != EventKind.PASSED:
                self.garbled(RuntimeError(text))
            elif message := self._gates.pop(ticket, None):
                self._line.send(message)
                if passed := self._frees.pop(ticket, None):
                    passed.set()

    def _answered(self, reply: Message, error: TransferError | None) -> None:
        answer, result = self._calls.pop(reply["call"], None), reply.get("result")
        if result and reply["to"] == "slots":
            self._announcing.add(range(*result))
        elif result and reply["to"] == "allocate" and answer:
            self._holdings.add(result)
        elif result and reply["to"] == "allocate":  # its caller has given up
            self._line.send({"type": "free", "blocks": result})
        if answer and error:
            answer.set_exception(error)
        elif answer:
            answer.set_result(result)

    def _begin(self, live: _Live, error: TransferError | None = None) -> Transfer:
        self._live[live.transfer.id] = live
        self._holdings.use(live.blocks)
        if error:
            self._end(live, error)
        return live.transfer

    def _end(self, live: _Live, error: TransferError | None) -> None:
        transfer = live.transfer
        del self._live[transfer.id]
        self._used_ids[transfer.id] = None
        if len(self._used_ids) > REMEMBERED:
            self._used_ids.popitem(last=False)
        self._holdings.stop_using(live.blocks)
        self._reservations.release(live.reserved)
        if transfer._lease:
            self._announcing.close(transfer._lease)
        transfer.error, transfer.seconds = error, time.monotonic() - live.called_at
        for callback in transfer._end(self.finished.append):
            try:
                self._callbacks.submit(_call_back, callback, transfer)
            except RuntimeError:  # the interpreter is exiting
                self._reactor.defer(callback, transfer)

    def _fail(self, error: TransferError) -> None:
        """Refuse all that is new, and stop vouching for the blocks of our sends."""
        self.failure = self.refusal = self.failure or error
        for live in self._live.values():
            if live.transfer._lease:
                self._announcing.close(live.transfer._lease)
        while self._calls:
            self._calls.popitem()[1].set_exception(TransferError(error.reason, error.message))
        self._gates.clear()
        while self._frees:
            self._frees.popitem()[1].set()

    def _end_all(self) -> None:
        for live in list(self._live.values()):
            self._end(live, self.failure)
        self._over.set()

    def _release(self) -> None:
        self._reactor.loop.remove_reader(self._outbox.fd)
        self._line.close()
        self._callbacks.shutdown(wait=False)


def _call_back(callback: Callable[[Transfer], object], transfer: Transfer) -> None:
    try:
        callback(transfer)
    except Exception:
        log.exception("a callback failed")
