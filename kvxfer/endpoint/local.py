"""An endpoint in this process: its wiring, its timer, its workers' events, and closing it."""

import atexit
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic

from prometheus_client import CollectorRegistry

from kvxfer.cache.kvcache import KVCache
from kvxfer.cache.memory import Placement
from kvxfer.control import auth
from kvxfer.control.address import advertised, is_loopback, parse_address, resolve
from kvxfer.control.connection import HEARTBEAT_SECONDS, Connection, Handler
from kvxfer.control.headroom import check_descriptors
from kvxfer.control.manager import ConnectionManager
from kvxfer.control.reactor import Reactor, locked
from kvxfer.control.remote import CALLER, RemoteClient
from kvxfer.control.rpc import RpcServer
from kvxfer.endpoint.callbacks import Callbacks
from kvxfer.endpoint.channels import Channels
from kvxfer.endpoint.completion import Completion
from kvxfer.endpoint.dialed import Dialed
from kvxfer.endpoint.driver import Driver, M
from kvxfer.endpoint.handles import Handle
from kvxfer.endpoint.interface import Endpoint
from kvxfer.endpoint.meter import Meter
from kvxfer.endpoint.peer_connection import EndpointContext, PeerConnection
from kvxfer.endpoint.stream import StreamOrder
from kvxfer.endpoint.transfer import Transfer
from kvxfer.errors import TransferError, printable, rejection
from kvxfer.metrics import Metrics
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol.actions import Complete
from kvxfer.protocol.messages import Hello
from kvxfer.protocol.peer import Peer, Profile
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.settings import Network
from kvxfer.transport.base import Channel, Resources
from kvxfer.transport.negotiation import Transports
from kvxfer.transport.progress_table import ProgressTable
from kvxfer.transport.workers import Workers
from kvxfer.util import checks
from kvxfer.util.latch import Latch
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_SHORTEST_TICK_SECONDS = 0.005
_REJECT_PATIENCE_SECONDS = 30
_Kind = _core.EventKind


@dataclass(frozen=True)
class Options:
    """`Sender` and `Receiver` explain most of these, and `Profile` the two that it has too."""

    listen: str | None = None
    transport: str = "auto"
    secret: auth.Secret = None
    insecure: bool = False
    checksum: bool = False
    network: Network | None = None
    registry: CollectorRegistry | None = None
    trace: bool = False
    copy_at_end: bool | None = False
    by_content: bool = False
    layout_map: Callable[[Placement, Placement], LayoutMap] = LayoutMap
    keep_finished: bool = True
    """False if nobody will call `finished`."""

    def __post_init__(self) -> None:
        for name in ("insecure", "checksum", "trace", "copy_at_end"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.flag(name, value))
        if self.registry is not None:
            checks.instance("registry", self.registry, CollectorRegistry)


class LocalEndpoint(Endpoint, Generic[M]):
    """What `SendingEndpoint` and `ReceivingEndpoint` share. Each calls `_start` last."""

    def __init__(self, cache: KVCache, options: Options, machine: type[M], sending: bool) -> None:
        checks.instance("cache", cache, KVCache)
        if not (sending or cache.memory.writable):
            raise ValueError("a pool of read-only arrays cannot receive")
        network = Network() if options.network is None else options.network
        checks.instance("network", network, Network)
        check_descriptors()
        memory, keys = cache.memory, auth.load_keys(options.secret)
        super().__init__(memory.placement, sending, keep_finished=options.keep_finished)
        listen, protected = options.listen, bool(keys or options.insecure)
        self._place = None if listen is None else listening_place(listen, protected)
        self._options = options
        self._failure: TransferError | None = None  # once set, the machine hears of no call
        self._server: RpcServer | None = None
        self._next_tick = 0.0
        self._timer: Any = None
        checksum, by_content = bool(options.checksum), options.by_content
        profile = Profile(sending, self.pool, checksum, by_content, options.layout_map)

        with ExitStack() as undo:
            self._order = order = StreamOrder(memory.gpu)
            self.progress_table = table = (
                ProgressTable(len(cache.spec.held_layers)) if sending else None
            )
            if table:
                undo.callback(table.close)
            undo.callback(order.watcher.stop)
            host = self._place and self._place[0]
            workers = undo.enter_context(Workers(order.events, order.device, table))
            resources = Resources(
                memory, network, workers, order.device, table, host, options.copy_at_end
            )
            self._problems = resources.problems
            transports = Transports(resources, options.transport)
            undo.callback(transports.close)
            self._meter = meter = Meter(Metrics.of(options.registry), sending)
            self.callbacks = Callbacks()
            undo.callback(self.callbacks.stop)
            self.reactor = reactor = Reactor(self._crashed)
            undo.push(lambda kind, *_: reactor.stop(lambda: None) if kind else None)
            self._machine = machine(profile)
            self._driver = driver = Driver(reactor, self._machine)
            driver.handlers[Complete] = self._complete
            self._channels = channels = Channels(reactor, driver, meter)
            self._context = EndpointContext(profile, reactor, driver, transports, channels, meter)
            self._manager = ConnectionManager(reactor, keys, network.peer_timeout, profile.hello())
            messenger, published = self._manager.messenger, table.native if table else None
            messenger.on_alert = self._catch_up
            self._handshake = self._machine.handshake
            self._handshake.wire(messenger.native, published, workers.doorbell, options.trace)
            self._dialed = Dialed(self._context, self._manager)
            self._undo = undo.pop_all()

    def _start(self) -> None:
        """The last step of a subclass's constructor: from here on, peers are heard."""
        reactor, network = self.reactor, self._options.network or Network()
        try:
            fd = self._order.events.fd
            reactor.soon(reactor.loop.add_reader, fd, reactor.guarded, self._read_events)
            reactor.soon(self._tick)
            if self._place:
                port = self._manager.listen(*self._place, self._handler_for, self._refused)
                self.address = advertised(self._place[0], port, network.advertise)
            self._meter.metrics.refreshers.add(self._refresh_metrics)
            atexit.register(self.close)
        except BaseException:
            self.close()
            raise

    def serve(self, server: RpcServer) -> None:
        """Answer the calls of `RemoteEndpoint`s on the port that this endpoint listens on."""
        self._server = server

    @locked
    def cancel(self, transfer: Transfer, error: TransferError | None = None) -> None:
        with self._driver as machine:
            if self._handles.of(transfer) and not self._failure:
                error = error or TransferError("cancelled", f"{transfer.id!r} was cancelled")
                machine.fail(transfer.id, error)

    @locked
    def renew(self, transfer: Transfer, seconds: float) -> None:
        with self._driver as machine:
            if self._handles.of(transfer) and not self._failure:
                machine.renew(transfer.id, seconds)
                self._wake_in(seconds)

    @locked
    def reject(self, id: str, why: str, source: Sequence[str] = ()) -> None:
        with self._driver as machine:
            # If we are closed, the senders' deadlines take over.
            peers = [] if self._failure else self._dialed.peers(source, _REJECT_PATIENCE_SECONDS)[0]
            machine.reject(id, rejection(id, why), peers)

    def failure(self, id: str) -> TransferError | None:
        """Why an id has failed, even one that only a peer has named."""
        self.poll()
        with self.reactor:
            return self._machine.failure(id)

    def in_flight(self, id: str) -> bool:
        return id in self._handles.live

    def poll(self) -> None:
        self.reactor.check_process()
        if self._handshake.has_notices and not self.reactor.held:
            self.reactor.run(self._catch_up)

    def connect(self, address: str, timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        with self._driver:
            if error := self._failure or self._dialed.peers([address], timeout)[1]:
                raise copy(error)
            found = self._dialed.latest[address]
        connection, peer = found.connection, found.peer
        while True:
            with self._driver:
                if connection.error:
                    raise copy(connection.error)
                if peer.layout and (peer.current or not (self.sending and peer.layout.overlaps)):
                    return self._describe(peer)
                if peer.layout:
                    peer.propose_channel()
            if time.monotonic() > deadline:
                late = f"nobody answered at {address} in {timeout:g} s{peer.setback}"
                raise TransferError("expired", late)
            time.sleep(0.002)

    def dialed(self, address: str) -> Peer | None:
        """Return the peer that was last dialed at an address. Its connection may have ended."""
        found = self._dialed.latest.get(address)
        return found.peer if found else None

    @locked
    def channel_to(self, address: str) -> Channel:
        """At a sender, after `connect`."""
        return self._channels.current(self._dialed.latest[address].peer)

    def status(self) -> dict[str, Any]:
        self.poll()
        with self.reactor:
            machine, now, handles = self._machine, time.monotonic(), self._handles.live
            peers = [self._describe(peer) for peer in machine.peers.values() if peer.layout]
            return {
                "address": self.address,
                "healthy": self.healthy,
                "problems": list(self._problems.values()),
                "draining": self.draining,
                "peers": sorted(peers, key=lambda peer: peer["address"]),
                "transfers": [
                    {
                        "id": id,
                        "state": machine.describe(id),
                        "seconds": now - handles[id].called_at if id in handles else 0.0,
                    }
                    for id in machine.live
                ],
            }

    @property
    def healthy(self) -> bool:
        return not (self.failed or self._problems)

    @property
    def failed(self) -> bool:
        """Unhealthy for good."""
        return bool(self._failure or self.reactor.inherited)

    @property
    def draining(self) -> bool:
        return self._machine.refusal is not None or self.reactor.inherited

    def _new_completion(self) -> Completion:
        return Completion(self.reactor, self._catch_up)

    # Under the lock.

    def _catch_up(self) -> None:
        if not self._failure:
            self._driver.catch_up()

    def _state_of(self, id: str) -> _core.TransferState | None:
        """None once it has ended, or the machine hears of no more calls."""
        admission = None if self._failure else self._machine.live.get(id)
        return admission.state if admission else None

    def _refuse(
        self,
        request: SendRequest | ExpectRequest,
        completion: Latch,
        slot: _core.ProgressSlot | None = None,
    ) -> Transfer:
        handle = self._handles.new(self, request, completion, slot)
        self._give_up(handle)
        return handle.transfer

    def _give_up(self, handle: Handle) -> None:
        """End a transfer without the machine, once nothing can touch its blocks."""
        error = self._machine.failure(handle.transfer.id) or self._failure
        assert error is not None
        self._meter.transfers.ended(error.reason, _core.Result(), 0.0)
        self._end(handle, error)

    def _complete(self, action: Complete) -> None:
        state, error, result = action.state, action.error, action.result
        if not (handle := self._handles.live.get(state.id)):  # after a crash
            return
        transfer = handle.transfer
        transfer.nbytes, transfer.transport = result.nbytes, result.transport
        transfer.payload = None if error else result.payload
        if self._options.trace:
            transfer.spans = result.spans
        ended_at = max(time.monotonic() - result.seconds_since_end(), handle.called_at)
        seconds = ended_at - handle.called_at
        self._meter.transfers.ended(error.reason if error else "ok", result, seconds)
        if error:
            level = logging.DEBUG if error.reason in ("cancelled", "closed") else logging.INFO
            peers = " ".join(part.address for part in self._handshake.view(state).parts)
            about = {"transfer": printable(state.id), "peer": peers}
            log.log(level, "transfer %r failed: %s", state.id, error, extra=about)
        self._end(handle, error, ended_at)

    def _stopping(self, handle: Handle) -> bool:
        return bool(self._failure or self._machine.failure(handle.transfer.id))

    def _refuse_new(self, error: TransferError) -> None:
        with self._driver as machine:
            machine.refuse_new(error)

    def _describe(self, peer: Peer) -> dict[str, Any]:
        assert peer.layout is not None
        spec = (peer.layout.dst if self.sending else peer.layout.src).spec
        rank = {"tp_rank": spec.tp_rank, "tp_size": spec.tp_size}
        return {"address": peer.address} | self._channels.describe(peer) | rank

    def _wake_in(self, seconds: float) -> None:
        if (deadline := time.monotonic() + seconds) < self._next_tick - _SHORTEST_TICK_SECONDS:
            self._next_tick = deadline
            self.reactor.soon(self._tick)

    def _crashed(self, cause: BaseException) -> None:
        what = self._what_crashed()
        self._fail(TransferError("internal", f"{what}: {cause!r}"))
        log.error(what, exc_info=cause)

    def _fail(self, error: TransferError) -> None:
        self._machine.refusal = error
        if not self._failure:
            self._failure = error
            self.reactor.soon(self._shut_down, error)

    def _refresh_metrics(self) -> None:
        self.poll()
        self.reactor.run(self._meter.refresh, self._handles.live)

    # On the control thread.

    def _wind_down(self) -> None:
        error = self._machine.refusal = TransferError("closed", "the endpoint was closed")
        if not self._failure:
            self._failure = error
            self._shut_down(error)

    def _shut_down(self, error: TransferError) -> None:
        """After a crash any step may raise, so each stands alone, and `_sweep` needs none."""
        self.reactor.spawn(self._sweep())
        for id in list(self._machine.live):
            self.reactor.guarded(self._driver.give, self._machine.fail, id, error)
        for connection in list(self._manager.connections):
            self.reactor.guarded(connection.close, error)
        self._manager.close_all(error)

    async def _sweep(self) -> None:
        await self.reactor.other_tasks()
        await self._channels.close_rest()
        with self.reactor:
            for handle in list(self._handles.live.values()):
                self._give_up(handle)
            self._handles.reservations.unshare()  # with any that a crash has left behind

    def _tick(self) -> None:
        now = time.monotonic()
        self._next_tick = now + HEARTBEAT_SECONDS
        try:
            self._manager.tick(now)
            self._dialed.tick()
            with self._driver as machine:
                self._next_tick = min(self._next_tick, machine.tick())
        finally:
            if self._timer:
                self._timer.cancel()
            delay = max(self._next_tick - now, _SHORTEST_TICK_SECONDS)
            self._timer = self.reactor.loop.call_later(delay, self.reactor.guarded, self._tick)

    def _read_events(self) -> None:
        for event in self._order.events.take():
            if event.kind is _Kind.FAILED:
                self._crashed(RuntimeError(event.text))
            else:
                self._channel_failed(event)

    def _channel_failed(self, event: _core.Event) -> None:
        for each in list(self._context.connections.values()):
            if (number := each.number_of(event.channel)) is None:
                continue
            if event.kind is _Kind.VIOLATED:
                return each.connection.breach(event.text)
            return each.path_broke(number, event.epoch, event.text)

    def _handler_for(self, connection: Connection, hello: Hello) -> Handler:
        if hello.role == CALLER:
            return RemoteClient(self.reactor, connection, lambda: self._server)
        return PeerConnection(
            self._context, connection, self._machine.new_peer(connection.address, dialed=False)
        )

    def _refused(self, address: str, error: TransferError) -> None:
        self._meter.metrics.refused.labels(error.reason).inc()
        self._machine.last_refused_peer = f" (last refused: {address}, {error})"
        log.warning("refused %s: %s", address, error, extra={"peer": address})

    def _release(self) -> None:
        self.reactor.loop.remove_reader(self._order.events.fd)
        self._meter.refresh(self._handles.live)
        self._meter.metrics.refreshers.discard(self._refresh_metrics)
        self._manager.close()
        self._undo.close()


def listening_place(listen: str, protected: bool) -> tuple[str, int]:
    host, port = parse_address(listen)
    ip = resolve(host)
    if not (protected or is_loopback(ip)):
        raise ValueError(
            f"listening on {listen}, beyond loopback, needs a secret of at least "
            f"{auth.MIN_SECRET_BYTES} bytes (also read from KVXFER_SECRET), "
            "or an explicit `insecure`"
        )
    return ip, port
