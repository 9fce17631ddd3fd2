"""One attached program, as its daemon sees it."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from kvxfer.attached import messages
from kvxfer.attached.owned_blocks import OwnedBlocks
from kvxfer.attached.pool import SharedPool
from kvxfer.control.local_connection import LocalConnection
from kvxfer.control.rpc import Call, RpcServer
from kvxfer.daemon.allocations import Allocations
from kvxfer.daemon.node import Node
from kvxfer.daemon.polling import Polling
from kvxfer.endpoint.arguments import expect_request, read_addresses, send_request
from kvxfer.endpoint.receiving import ReceivingEndpoint
from kvxfer.endpoint.sending import SendingEndpoint
from kvxfer.endpoint.transfer import Transfer
from kvxfer.errors import SetupError, TransferError, printable
from kvxfer.plan.segments import Table
from kvxfer.plan.tables import arrays_from_wire, tables_from_wire
from kvxfer.protocol.requests import Slot
from kvxfer.util import checks
from kvxfer.util.descriptors import shortage_behind
from kvxfer.util.limits import MAX_TRANSFERS
from kvxfer.util.threads import in_thread

log = logging.getLogger(__name__)
SLOTS_AT_ONCE = 256


@dataclass
class Service:
    """What the sessions of one daemon share."""

    node: Node
    endpoint: SendingEndpoint | ReceivingEndpoint
    pool: SharedPool
    polling: Polling
    sessions: set["Session"] = field(default_factory=set)
    free_slots: list[int] = field(
        default_factory=lambda: [*reversed(range(0, MAX_TRANSFERS, SLOTS_AT_ONCE))]
    )
    """The first of each run of the progress table's slots that no program has."""


class Session:
    """Acts on a program's messages, under the endpoint's lock.

    A program checks its own calls, so a wrong message is a breach, and ends its session. Its blocks
    and slots return once its transfers have ended and it can write no more: because it has said
    `leave`, which it does with its GPU idle, or because its process is gone.
    """

    def __init__(self, service: Service, connection: socket.socket, pid: int) -> None:
        self.attached = False
        self._service, self._endpoint, self._pid = service, service.endpoint, pid
        self._reactor, self._pool = service.endpoint.reactor, service.endpoint.pool
        self._owned = OwnedBlocks(self._pool)
        self._allocations = Allocations(self._reactor, service.node.allocator, self._owned)
        self._slots: list[int] = []
        self._transfers: dict[str, tuple[Transfer, int]] = {}  # with their numbers of tokens
        self._error: TransferError | None = None
        self._greeted = self._said_bye = self._harmless = False
        self._rpc = RpcServer()
        self._rpc.on(messages.Allocate, self._on_allocate)
        self._rpc.on(messages.Connect, self._on_connect)
        self._rpc.on(messages.Slots, lambda call: call.reply(self._grant_slots()))
        self._rpc.on(messages.Offers, lambda call: call.reply(self._endpoint.offers()))
        self._rpc.on(messages.Status, lambda call: call.reply(service.node.status()))
        self._program = LocalConnection(self._reactor, connection, self, self._pool.on_gpu)

    def describe(self) -> dict[str, Any]:
        return {
            "pid": self._pid,
            "state": "leaving" if self._error else "attached",
            "blocks": len(self._owned.blocks),
            "transfers": len(self._transfers),
        }

    def drain(self) -> None:
        if self.attached:
            self._program.send(messages.Draining())
        self._allocations.fail_all(TransferError("closed", "the daemon is draining"))

    def close(self, error: TransferError) -> None:
        """Once no transfer is live."""
        self._say_bye(self._error or error)
        self._program.close()
        self._service.sessions.discard(self)

    # For the connection.

    def received(self, message: Any) -> None:
        if message == {"type": "leave"}:
            self._harmless = True
            self._stop(TransferError("closed", "the program closed its client"))
        elif self._program.clogged:
            self._stop(TransferError("limit", "the program has stopped reading from its daemon"))
        elif self._error:
            return
        elif self.attached:
            self._act(messages.from_program(message))
        else:
            self._greet(msgspec.convert(message, messages.Greeting))

    def garbled(self, error: BaseException) -> None:
        if not self._error:
            why = f"the daemon refused a message of process {self._pid}: {printable(repr(error))}"
            log.warning("%s", why)
            self._stop(TransferError("protocol", why))

    def hung_up(self) -> None:
        if self.attached and not self._error:
            log.warning("process %d has died, with %d transfers", self._pid, len(self._transfers))
        self._stop(TransferError("cancelled", "the program that it belongs to has died"))

    def gone(self) -> None:
        self._harmless = True
        self._settle()

    # The start and the end of a session.

    def _greet(self, greeting: messages.Greeting) -> None:
        service, endpoint = self._service, self._endpoint
        if self._greeted or greeting.type not in ("attach", "status"):
            raise ValueError("the program has not attached")
        self._greeted = True
        try:
            if greeting.version != messages.VERSION:
                raise SetupError("it runs another release of kvxfer")
            if greeting.type == "status":
                return self._program.answer(messages.Report(service.node.status()))
            if endpoint.draining:
                raise SetupError("it is draining")
            with ExitStack() as stack:
                for fd in (descriptors := service.pool.descriptors()):
                    stack.callback(os.close, fd)
                slots = self._grant_slots() if endpoint.sending else None
                if table := endpoint.progress_table:
                    descriptors = [*descriptors, table.slots.fd, table.doorbells.fd]
                about = service.node.role, endpoint.address, service.pool.description
                self._program.answer(messages.Welcome(*about, slots), descriptors)
        except (SetupError, TransferError, OSError) as error:
            return self._program.answer(messages.Refused(shortage_behind(error) or str(error)))
        self.attached = True
        log.debug("process %d has attached", self._pid)

    def _stop(self, error: TransferError) -> None:
        if not self._error:
            self._error = error
            self._allocations.fail_all(error)
            for transfer, _ in list(self._transfers.values()):
                self._endpoint.cancel(transfer, error)
        self._settle()

    def _settle(self) -> None:
        if not self._error or self._transfers:
            return
        self._say_bye(self._error)
        if (self._harmless or not self.attached) and self in self._service.sessions:
            self.close(self._error)
            self._service.free_slots += self._slots
            self._service.node.allocator.free(self._owned.blocks)

    def _say_bye(self, error: TransferError) -> None:
        if self.attached and not self._said_bye:
            self._said_bye = True
            self._program.send(messages.Bye().with_error(error))

    # The program's messages.

    def _act(self, message: messages.Message) -> None:
        endpoint = self._endpoint
        match message:
            case messages.Send() if isinstance(endpoint, SendingEndpoint):
                self._on_send(endpoint, message)
            case messages.Expect() if isinstance(endpoint, ReceivingEndpoint):
                self._on_expect(endpoint, message)
            case messages.Request():
                self._rpc.dispatch(Call(message, str(self._pid), partial(self._reply, message)))
            case messages.Abort():
                self._stop(TransferError("internal", "the program's client has failed"))
            case messages.Free():
                self._owned.remove(self._owned.check_free(message.blocks))
                self._service.node.allocator.free(message.blocks)
            case messages.Reject(id, why, source):
                checks.transfer_id(id)
                if id in self._transfers or not endpoint.in_flight(id):
                    endpoint.reject(id, why, read_addresses("source", source or None))
            case _:
                if found := self._transfers.get(message.id):  # type: ignore[attr-defined]
                    self._act_on(*found, message)

    def _act_on(self, transfer: Transfer, num_tokens: int, message: messages.Message) -> None:
        self._service.polling.renew()
        match message:
            case messages.OpenGate() if isinstance(self._endpoint, ReceivingEndpoint):
                self._endpoint.open_gate(transfer)
            case messages.Extend(id, blocks, upto):
                tables = tables_from_wire(self._pool, blocks, num_tokens, 0, upto)
                used = self._owned.check_tables(tables, num_tokens, 0, upto)
                transfer.extend(tables, upto)
                if id in self._transfers:
                    self._owned.use(id, used)
            case messages.SetPayload():
                transfer.set_payload(message.payload)
            case messages.Cancel():
                transfer.cancel()
            case messages.Renew():
                transfer.renew(message.seconds)

    def _reply(self, request: messages.Request, result: Any, error: TransferError | None) -> None:
        with self._reactor:
            reply = messages.Reply(request.call, str(request.__struct_config__.tag), result)
            self._program.send(reply.with_error(error))

    def _on_allocate(self, call: Call[messages.Allocate]) -> None:
        if self._endpoint.draining:
            raise TransferError("closed", "the daemon is draining")
        self._allocations.request(call)

    def _on_connect(self, call: Call[messages.Connect]) -> None:
        (address,) = read_addresses("address", [call.request.address])
        seconds = checks.seconds("timeout", call.request.seconds)

        def connect() -> None:
            try:
                call.reply(self._endpoint.connect(address, seconds))
            except TransferError as error:
                call.fail(error)

        in_thread(connect)

    def _grant_slots(self) -> tuple[int, int]:
        if not self._service.free_slots:
            raise TransferError("limit", "the daemon has too many programs, or sends in flight")
        self._slots.append(first := self._service.free_slots.pop())
        return first, first + SLOTS_AT_ONCE

    def _on_send(self, endpoint: SendingEndpoint, message: messages.Send) -> None:
        id, to, wire, count = message.arguments[:4]
        tables, more = arrays_from_wire(wire), message.arguments[4:]
        request = send_request(self._pool, id, to or None, tables, count, *more, message.priority)
        blocks = self._owned.check_tables(request.tables, count, 0, request.upto)
        slot = Slot(message.slot, checks.integer("generation", message.generation, 0, 2**64 - 1))
        if slot.number - slot.number % SLOTS_AT_ONCE not in self._slots:
            raise ValueError(f"slot {slot.number} is not this program's")
        self._begin(id, count, blocks, partial(endpoint.send, request, slot))

    def _on_expect(self, endpoint: ReceivingEndpoint, message: messages.Expect) -> None:
        id, tables, count, skip, timeout, tag, source = message.arguments
        arguments = id, arrays_from_wire(tables), count, skip, timeout, tag, source or None
        request = expect_request(self._pool, *arguments, message.priority)
        blocks = self._owned.check_tables(request.tables, count, skip, count)
        self._begin(id, count, blocks, partial(endpoint.expect, request, message.gated))

    def _begin(
        self, id: str, num_tokens: int, blocks: list[Table], start: Callable[[], Transfer]
    ) -> None:
        if id in self._transfers:
            raise ValueError(f"the transfer id {id!r} is in use")
        if why := self._endpoint.used(id):  # by another program, which this one cannot know
            return self._program.send(
                messages.Ended(id).with_error(TransferError("duplicate", why))
            )
        transfer = start()
        self._transfers[id] = transfer, num_tokens
        self._owned.use(id, blocks)
        self._endpoint.when_done(transfer, partial(self._reactor.guarded, self._ended, transfer))
        self._service.polling.renew()

    def _ended(self, transfer: Transfer) -> None:
        facts = transfer.nbytes, transfer.transport, transfer.payload, list(transfer.spans)
        self._program.send(messages.Ended(transfer.id, facts).with_error(transfer.error))
        del self._transfers[transfer.id]
        self._owned.release(transfer.id)
        self._service.polling.renew()
        if self._error:  # any thread may end a transfer, but only the control thread a session
            self._reactor.soon(self._settle)
