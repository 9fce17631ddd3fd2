"""A program's side of its daemon's endpoint."""

import asyncio
import atexit
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from kvxfer.attached import messages, unix
from kvxfer.attached.news import FRESH_NS, Completion, News
from kvxfer.attached.owned_blocks import OwnedBlocks
from kvxfer.attached.pool import finish_work, map_host, map_pool
from kvxfer.cache.hostmem import Mapping
from kvxfer.cache.memory import Memory
from kvxfer.control.local_connection import LocalConnection
from kvxfer.control.reactor import Reactor, locked
from kvxfer.control.rpc import RpcClient
from kvxfer.endpoint.callbacks import Callbacks
from kvxfer.endpoint.handles import Handle
from kvxfer.endpoint.interface import Endpoint
from kvxfer.endpoint.opening import C, opened
from kvxfer.endpoint.stream import Progress, StreamOrder
from kvxfer.endpoint.transfer import Offer, Transfer
from kvxfer.errors import TransferError, printable
from kvxfer.native import _core
from kvxfer.plan.tables import tables_to_wire
from kvxfer.protocol.codec import encode
from kvxfer.protocol.failures import too_many
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.util.latch import Latch
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_PATIENCE_SECONDS = 10.0  # for an answer that the daemon gives at once
_STARTUP_SECONDS = 120  # a daemon has its socket before it has torch and its pool


def attach_to(path: Path, timeout: float, wrap: Callable[[Memory, "AttachedEndpoint"], C]) -> C:
    """Wrap the daemon's pool and endpoint, waiting up to `timeout` seconds for it to start."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            greeted = unix.greet(path, messages.Welcome, max(timeout, _STARTUP_SECONDS))
            break
        except unix.NoDaemon:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)
    descriptors = iter(greeted.descriptors)
    try:
        memory = map_pool(greeted.answer.pool, descriptors.__next__)
        table = [map_host(fd) for fd in descriptors]
        return opened(lambda: wrap(memory, AttachedEndpoint(path, greeted, memory, table)))
    except BaseException:
        for fd in descriptors:
            os.close(fd)
        with greeted.connection, suppress(OSError):
            greeted.connection.sendall(encode(messages.Leave()))
        raise


class AttachedEndpoint(Endpoint):
    """A transfer ends here only on the daemon's word, or once the daemon's process is gone.

    It keeps no pool mapped, so that only the tensors do.
    """

    def __init__(
        self, path: Path, greeted: unix.Greeted, memory: Memory, table: list[Mapping]
    ) -> None:
        welcome, pool = greeted.answer, memory.placement
        super().__init__(pool, welcome.role == "prefill", welcome.address)
        self._path, self._gpu = path, memory.gpu
        self._refusal: TransferError | None = None  # once set, no new transfer starts
        self._failure: TransferError | None = None  # once set, the daemon is asked nothing more
        self._over = asyncio.Event()
        self._cancelled: set[str] = set()
        self._held_back: set[Latch] = set()  # one for each `free` that awaits the stream
        self._owned, self._order = OwnedBlocks(pool), StreamOrder(memory.gpu)
        if self.sending:
            layers = pool.spec.held_layers
            view = _core.view_table(table[0].map, table[1].map, len(layers))
            self.progress = Progress(view, range(*welcome.slots), layers, self._order)
        connection = greeted.connection
        watch = _core.SocketWatch(connection.fileno(), FRESH_NS)
        self._socket = _core.local_socket(connection.fileno())
        self._socket.flush_in_background()
        self.callbacks = Callbacks()
        try:
            self.reactor = reactor = Reactor(self.garbled)
        except BaseException:
            self.callbacks.stop()
            self._socket.close()
            raise
        self._rpc = RpcClient(reactor)
        with reactor:
            self._daemon = LocalConnection(
                reactor, connection, self, pool.on_gpu, greeted.unpacker, self._socket
            )
        self._news = News(reactor, self._daemon, watch)
        fd = self._order.events.fd
        reactor.soon(reactor.loop.add_reader, fd, reactor.guarded, self._read_events)
        atexit.register(self.close)

    def allocate(self, count: int, seconds: float) -> list[int]:
        held_back = list(self._held_back)
        try:
            return self._allocate(count, seconds)
        except TransferError as error:
            if seconds or error.reason != "limit" or not held_back:
                raise
        # What this program has freed must count, though its stream is not there yet.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for passed in held_back:
            passed.wait(max(deadline - time.monotonic(), 0))
        return self._allocate(count, 0.0)

    @locked
    def free(self, blocks: Any) -> None:
        def give_back() -> None:
            self._daemon.send(messages.Free(ids.tolist()))
            self._held_back.discard(passed)
            passed.set()

        ids, passed = self._owned.check_free(blocks), Latch()
        # The next owner is on another stream, so ours must be past the blocks first.
        mark = 0 if self._failure else self._order.mark()
        with self.reactor.whole:
            self._owned.remove(ids)
            if mark:
                self._held_back.add(passed)
                self._order.waiting[mark] = give_back
            elif not self._failure:
                give_back()

    def send(self, request: SendRequest) -> Transfer:
        if not (request.to or self.address):
            raise ValueError("send needs `to`, unless the Sender was made with `listen`")
        error = None
        while self.progress.exhausted and not error:
            try:
                self._call(messages.Slots())
            except TransferError as refusal:
                error = copy(refusal)
        # Another thread may take the last slot first.
        return self._begin(self._send, request, error) or self.send(request)

    def expect(self, request: ExpectRequest) -> Transfer:
        return self._begin(self._expect, request, None)

    def poll(self) -> None:
        self._news.poll()

    def offers(self) -> list[Offer]:
        try:
            return [Offer(*offer) for offer in self._call(messages.Offers())]
        except TransferError:
            if self.healthy:
                raise
            return []

    @locked
    def cancel(self, transfer: Transfer) -> None:
        if self._handles.of(transfer) and transfer.id not in self._cancelled:
            with self.reactor.whole:
                self._cancelled.add(transfer.id)
                self._daemon.send(messages.Cancel(transfer.id))

    def renew(self, transfer: Transfer, seconds: float) -> None:
        self._tell(messages.Renew(transfer.id, seconds))

    def reject(self, id: str, why: str, source: Sequence[str] = ()) -> None:
        self._tell(messages.Reject(id, printable(why) if why else "", list(source)))

    def connect(self, address: str, timeout: float) -> dict[str, Any]:
        return dict(self._call(messages.Connect(address, timeout), timeout))

    def status(self) -> dict[str, Any]:
        return dict(self._call(messages.Status()))

    @property
    def healthy(self) -> bool:
        return self._failure is None and not self.reactor.inherited

    @property
    def draining(self) -> bool:
        return self._refusal is not None or self.reactor.inherited

    def _new_completion(self) -> Latch:
        return Completion(self._news)

    def _allocate(self, count: int, seconds: float) -> list[int]:
        request = messages.Allocate(count, seconds)
        return self._call(request, seconds, self.free)  # type: ignore[no-any-return]

    def _call(
        self, request: messages.Request, wait: float = 0, undo: Callable[[Any], None] | None = None
    ) -> Any:
        """Return the daemon's answer, which may take it `wait` seconds, or raise TransferError."""

        def send(number: int) -> None:
            if error := self._failure or self._clog():
                raise copy(error)
            request.call = number
            with self.reactor.whole:
                self._daemon.send(request)

        late = f"the daemon at {self._path} does not answer"
        return self._rpc.call(send, wait + _PATIENCE_SECONDS, late, undo)

    @locked
    def _tell(self, message: messages.Message) -> None:
        """Send what may be lost on a daemon that has stopped reading: deadlines then take over."""
        if not (self._failure or self._daemon.clogged):
            with self.reactor.whole:
                self._daemon.send(message)

    # For the connection.

    def received(self, message: Any) -> None:
        message = messages.from_daemon(message)
        if isinstance(message, messages.Ended) and (handle := self._handles.live.get(message.id)):
            if message.facts:
                transfer = handle.transfer
                transfer.nbytes, transfer.transport, transfer.payload, spans = message.facts
                transfer.spans = spans or ()
            self._end(handle, message.error)
        elif isinstance(message, messages.Reply):
            self._on_reply(message)
        elif isinstance(message, messages.Draining):
            self._refuse_new(TransferError("closed", "the daemon is draining"))
        elif isinstance(message, messages.Bye) and (error := message.error):
            self._fail(error)
            self.gone()

    def garbled(self, error: BaseException) -> None:
        """Our books may be wrong, so the daemon ends all of our transfers, and then says `Bye`."""
        what = self._what_crashed()
        self._fail(TransferError("internal", f"{what}: {error!r}"))
        self._daemon.send(messages.Abort())
        log.error(what, exc_info=error)

    def hung_up(self) -> None:
        self._fail(TransferError("peer_lost", f"the daemon at {self._path} has died"))

    def gone(self) -> None:
        for handle in list(self._handles.live.values()):
            self._end(handle, self._failure)
        self.reactor.soon(self._over.set)

    # Under the lock.

    def _send(
        self, request: SendRequest, completion: Latch, error: TransferError | None
    ) -> Transfer | None:
        """Returns None if no slot is free."""
        self._handles.check_id(request.id)
        blocks = self._owned.check_tables(request.tables, request.num_tokens, 0, request.upto)
        if error := error or self._no_room():
            return self._refuse(request, completion, _core.ProgressSlot(), error)
        if self.progress.exhausted:
            return None
        arguments = request.id, request.to, tables_to_wire(request.tables), *request[3:8]
        with self.reactor.whole:
            slot = self.progress.open(request.upto)
            transfer = self._handles.add(self, request, completion, slot)
            self._daemon.send(
                messages.Send(arguments, slot.slot, slot.generation, request.priority)
            )
            self._owned.use(request.id, blocks)
        return transfer

    def _expect(self, request: ExpectRequest, completion: Latch, _: None) -> Transfer:
        self._handles.check_id(id := request.id)
        count = request.num_tokens
        blocks = self._owned.check_tables(request.tables, count, request.skip, count)
        if error := self._no_room():
            return self._refuse(request, completion, None, error)
        watcher, stream = self._order.watcher, self._order.current()
        gated = not watcher.idle(stream)
        arguments = id, tables_to_wire(request.tables), *request[2:7]
        with self.reactor.whole:
            transfer = self._handles.add(self, request, completion)
            self._daemon.send(messages.Expect(arguments, gated, request.priority))
            if gated:  # second, so that it cannot overtake
                self._socket.send_after(watcher, stream, encode(messages.OpenGate(id)))
            self._owned.use(id, blocks)
        return transfer

    def _extend(self, request: SendRequest) -> None:
        blocks = self._owned.check_tables(request.tables, request.num_tokens, 0, request.upto)
        self._owned.use(request.id, blocks)
        self._daemon.send(messages.Extend(request.id, tables_to_wire(request.tables), request.upto))

    def _set_payload(self, id: str, payload: bytes) -> None:
        self._daemon.send(messages.SetPayload(id, payload))

    def _stopping(self, handle: Handle) -> bool:
        return bool(self._failure) or handle.transfer.id in self._cancelled

    def _refuse_new(self, error: TransferError) -> None:
        self._refusal = self._refusal or error

    def _no_room(self) -> TransferError | None:
        return too_many(len(self._handles.live)) or self._refusal or self._clog()

    def _clog(self) -> TransferError | None:
        if self._daemon.clogged:
            return TransferError("limit", f"the daemon at {self._path} has stopped reading")
        return None

    def _refuse(
        self,
        request: SendRequest | ExpectRequest,
        completion: Latch,
        slot: _core.ProgressSlot | None,
        error: TransferError,
    ) -> Transfer:
        self._end(handle := self._handles.new(self, request, completion, slot), error)
        return handle.transfer

    def _read_events(self) -> None:
        for event in self._order.events.take():
            if event.kind is _core.EventKind.PASSED:
                self._order.passed(event.epoch)
            else:
                self.garbled(RuntimeError(event.text))

    def _on_reply(self, reply: messages.Reply) -> None:
        awaited = self._rpc.resolve(reply.call, copy(reply.result), reply.error)
        if reply.result and reply.to == "slots":
            self.progress.add(range(*reply.result))
        elif reply.result and reply.to == "allocate" and awaited:
            self._owned.add(reply.result)
        elif reply.result and reply.to == "allocate":  # its caller has given up
            self._daemon.send(messages.Free(reply.result))

    def _end(self, handle: Handle, error: TransferError | None, ended_at: float = 0) -> None:
        self._owned.release(handle.transfer.id)
        self._cancelled.discard(handle.transfer.id)
        super()._end(handle, error, ended_at)

    def _fail(self, error: TransferError) -> None:
        """Refuse all that is new, and stop vouching for the blocks of our sends."""
        self._failure = self._refusal = self._failure or error
        for handle in self._handles.live.values():
            if handle.slot:
                self.progress.close(handle.slot)
        self._rpc.fail_all(error)
        self._order.waiting.clear()
        while self._held_back:
            self._held_back.pop().set()

    # On the control thread.

    def _wind_down(self) -> None:
        self.reactor.spawn(self._leave())
        self._fail(TransferError("closed", "the client was closed"))

    async def _leave(self) -> None:
        # After `Leave` the blocks and slots are another program's.
        finish_work(self._gpu)
        self._order.watcher.stop()
        with self.reactor:
            self._daemon.send(messages.Leave())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._over.wait(), _PATIENCE_SECONDS)
        with self.reactor:
            self.gone()

    def _release(self) -> None:
        self.reactor.loop.remove_reader(self._order.events.fd)
        self._daemon.close()
