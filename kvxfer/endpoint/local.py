"""What a Sender and a Receiver have in common: their wiring, status and ending."""

import atexit
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, Generic, Self

from prometheus_client import CollectorRegistry

from kvxfer.cache.kvcache import KVCache
from kvxfer.cache.memory import Placement
from kvxfer.control import auth
from kvxfer.control.address import advertised, is_loopback, parse_address, resolve
from kvxfer.control.connection import HEARTBEAT_SECONDS, Connection, Handler
from kvxfer.control.manager import ConnectionManager
from kvxfer.control.reactor import Reactor
from kvxfer.control.remote import Answerer, Call
from kvxfer.endpoint.peer import Home, Peer
from kvxfer.endpoint.transfer import Transfer, take_all, wait_for_all
from kvxfer.errors import TransferError, printable
from kvxfer.gpu.device import open_device, stream_getter
from kvxfer.metrics import Meter, Metrics
from kvxfer.native import EventKind, _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol.common import A, Life
from kvxfer.protocol.wire import Message
from kvxfer.settings import Network
from kvxfer.transport.base import Resources
from kvxfer.transport.negotiation import Transports
from kvxfer.transport.progress_table import ProgressTable
from kvxfer.util import checks
from kvxfer.util.limits import MAX_PEERS, REMEMBERED

log = logging.getLogger("kvxfer")
_SHORTEST_TICK_SECONDS = 0.005


class Endpoint(ABC, Generic[A]):
    _sending: bool
    _route: Callable[[Placement, Placement], LayoutMap] = LayoutMap
    _by_content = False
    """Towards a peer that says so too, each transfer's ContentTag is compared, and not `model`."""
    _on_call: Callable[[Call], None] | None = None

    def __init__(
        self,
        cache: KVCache,
        *,
        listen: str | None,
        transport: str,
        secret: auth.Secret,
        insecure: bool,
        checksum: bool,
        network: Network | None,
        registry: CollectorRegistry | None,
        trace: bool,
        copy_at_end: bool | None = False,
    ) -> None:
        checks.instance("cache", cache, KVCache)
        if network is not None:
            checks.instance("network", network, Network)
        self.cache = cache
        self.address: str | None = None
        """Where peers reach this end, as "host:port"; None if it does not listen."""
        network, keys, memory = network or Network(), auth.load_keys(secret), cache.memory
        host, port = (
            (None, 0) if listen is None else _listening_place(listen, bool(keys or insecure))
        )
        self._trace = trace
        self._pid = os.getpid()
        self._closed = False
        self._crash: TransferError | None = None
        self._finished: deque[Transfer] = deque(maxlen=REMEMBERED)
        self._dialed: dict[str, Peer] = {}
        self._stream = stream_getter(memory.gpu)
        self._next_tick = 0.0
        self._timer: Any = None

        with ExitStack() as undo:
            outbox = _core.EventQueue()
            device = None if memory.gpu is None else open_device(memory.gpu)
            self._watcher = _core.StreamWatcher(device, outbox)
            board = ProgressTable(len(cache.spec.held_layers)) if self._sending else None
            if board:
                undo.callback(board.close)
            undo.callback(self._watcher.stop)
            local = Resources(memory, network, outbox, device, board, host, copy_at_end)
            transports = Transports(local, transport)
            undo.callback(transports.close)
            self._life = self._make_life(local)
            self._meter = Meter(Metrics.of(registry), "sent" if self._sending else "received")
            self._reactor = Reactor(self._crashed)
            self._home = Home(
                self._reactor, local, transports, self._life, self._meter, checksum, self._route
            )
            self._home.by_content = self._by_content
            about = {
                "role": "sender" if self._sending else "receiver",
                "pool": memory.placement.to_dict(),
                "checksum": bool(checksum),
            }
            if self._by_content:
                about["contents"] = True
            self._switchboard = ConnectionManager(self._reactor, keys, network.peer_timeout, about)
            self._undo = undo.pop_all()
        try:
            self._reactor.soon(self._start)
            if host is not None:
                port = self._switchboard.listen(host, port, self._handler_for, self._refused)
                self.address = advertised(host, port, network.advertise)
        except BaseException:
            self.close()
            raise
        self._meter.metrics.refreshers.add(self._refresh_metrics)
        atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        """False once a background thread or the device has failed, or the end is closed."""
        return not (self._crash or self._closed) and self._reactor.thread.is_alive()

    @property
    def draining(self) -> bool:
        return self._life.refusal is not None

    def finished(self) -> list[Transfer]:
        """Return, without blocking, each transfer that has ended since the last call."""
        return take_all(self._finished)

    def connect(self, address: str, timeout: float = 30) -> dict[str, Any]:
        """Open a link now, not in the first transfer, and return its entry of `status()`.

        A sender's call also chooses the transport. Blocks; raises TransferError.
        """
        deadline = time.monotonic() + checks.seconds("timeout", timeout)
        with self._reactor:
            (peer,) = self._dial(read_addresses("address", [address]), timeout)
        while True:
            with self._reactor:
                if error := peer.link.error:
                    raise TransferError(error.reason, error.message)
                if peer.layout and not (
                    self._sending and peer.layout.overlaps and not peer.channel()
                ):
                    return peer.describe()
            if time.monotonic() > deadline:
                raise TransferError("expired", f"nobody answered at {address} in {timeout:g} s")
            time.sleep(0.002)

    def status(self) -> dict[str, Any]:
        """Return the peers and the transfers in flight, as data fit for JSON."""
        with self._reactor:
            now = time.monotonic()
            return {
                "address": self.address,
                "healthy": self.healthy,
                "draining": self.draining,
                "peers": sorted(
                    (p.describe() for p in self._home.peers), key=lambda p: p["address"]
                ),
                "transfers": [
                    {
                        "id": attempt.id,
                        "state": _state(attempt),
                        "seconds": now - attempt.called_at if attempt.transfer else 0.0,
                    }
                    for attempt in self._life.live.values()
                ],
            }

    def drain(self, timeout: float = 30) -> bool:
        """Refuse new transfers, wait for those in flight, and return whether all have ended."""
        seconds = checks.patience(timeout)
        with self._reactor:
            self._life.refuse_new(TransferError("closed", "the end is draining"))
            transfers = [each.transfer for each in self._life.live.values() if each.transfer]
        return wait_for_all(transfers, seconds)

    def close(self) -> None:
        """Fail what is in flight, and return once nothing can touch the pool."""
        if os.getpid() != self._pid:
            return  # a forked child has none of our threads
        with self._reactor:
            if not self._closed:
                self._closed = True
                error = TransferError("closed", "the end was closed")
                self._life.refusal = error
                self._reactor.soon(self._shut_down, error)
                self._reactor.stop(self._release)
        self._reactor.join()
        self._meter.metrics.refreshers.discard(self._refresh_metrics)
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For transfers and the two ends; all but the first two under the lock.

    def _cancel(self, transfer: Transfer, error: TransferError | None = None) -> None:
        with self._reactor:
            if attempt := self._attempt_of(transfer):
                error = error or TransferError("cancelled", f"{transfer.id!r} was cancelled")
                self._life.fail(attempt, error)

    def _renew(self, transfer: Transfer, seconds: float) -> None:
        with self._reactor:
            if attempt := self._attempt_of(transfer):
                self._life.renew(attempt, seconds)
                self._wake_by(attempt.deadline)

    def _attempt_of(self, transfer: Transfer) -> A | None:
        attempt = self._life.live.get(transfer.id)
        return attempt if attempt and attempt.transfer is transfer else None

    def _dial(self, addresses: list[str], timeout: float) -> list[Peer]:
        """Raises TransferError if this end is closed, or has too many peers."""
        peers = []
        for address in addresses:
            peer = self._dialed.get(address)
            if peer is None or peer.link.error:
                if self._closed:
                    raise TransferError("closed", "the end was closed")
                if peer and peer.layout:
                    self._meter.metrics.reconnects.inc()
                if len(self._dialed) > 2 * MAX_PEERS:
                    self._dialed = {a: p for a, p in self._dialed.items() if not p.link.error}
                link = self._switchboard.dial(address)
                link.handler = self._dialed[address] = peer = Peer(self._home, link)
            if not peer.layout:
                peer.needed_until = max(peer.needed_until, time.monotonic() + timeout)
            peers.append(peer)
        return peers

    def _begin(self, attempt: A, transfer: Transfer, timeout: float, addresses: list[str]) -> None:
        self._meter.tally.began()
        try:
            peers = self._dial(addresses, timeout)
        except TransferError as error:
            peers = []
            self._life.refuse_at_call(attempt, error)
        self._life.begin(attempt, transfer, timeout, peers)
        self._wake_by(attempt.deadline)
        # A sender's caller has layers to announce first, and would have to share the GIL.
        if not self._sending or threading.current_thread() is self._reactor.thread:
            self._reactor.stay_awake()

    def _ended(self, attempt: A) -> None:
        transfer = attempt.transfer
        transfer.error, transfer.transport = attempt.error, attempt.transport
        transfer.nbytes, transfer.seconds = attempt.nbytes, time.monotonic() - attempt.called_at
        if self._trace:
            transfer.spans = [
                (layer.number, *span)
                for leg in attempt.legs.values()
                if leg.job and leg.peer.layout
                for layer, span in zip(leg.peer.layout.layers, leg.job.spans(), strict=True)
                if span[1]
            ]
        self._meter.tally.ended(attempt, transfer.seconds)
        if attempt.error:
            level = (
                logging.DEBUG if attempt.error.reason in ("cancelled", "closed") else logging.INFO
            )
            about = {
                "transfer": printable(attempt.id),
                "peer": " ".join(p.address for p in attempt.legs),
            }
            log.log(level, "transfer %r failed: %s", attempt.id, attempt.error, extra=about)
        callbacks = transfer._end(self._finished.append)
        for callback in callbacks:
            self._reactor.defer(callback, transfer)

    @abstractmethod
    def _make_life(self, local: Resources) -> Life[A]: ...

    def _gate_passed(self, ticket: int) -> None:
        """A stream has reached the point that `StreamWatcher.gate` marked."""

    # On the control thread.

    def _start(self) -> None:
        outbox = self._home.local.outbox
        self._reactor.loop.add_reader(outbox.fd, self._reactor.guarded, self._read_reports)
        self._tick()

    def _tick(self) -> None:
        now = time.monotonic()
        self._next_tick = now + HEARTBEAT_SECONDS
        try:
            self._switchboard.tick(now)
            self._next_tick = min(self._next_tick, self._life.tick())
        finally:
            if self._timer:
                self._timer.cancel()
            delay = max(self._next_tick - now, _SHORTEST_TICK_SECONDS)
            self._timer = self._reactor.loop.call_later(delay, self._reactor.guarded, self._tick)

    def _wake_by(self, deadline: float) -> None:
        if deadline < self._next_tick - _SHORTEST_TICK_SECONDS:
            self._next_tick = deadline
            self._reactor.soon(self._tick)

    def _read_reports(self) -> None:
        for report, channel_id, ticket, text in self._home.local.outbox.take():
            if report <= EventKind.REVOKED:
                self._life.job_ended(channel_id, ticket, report)
            elif report == EventKind.PASSED:
                self._gate_passed(ticket)
            elif report == EventKind.FAILED:
                self._crashed(RuntimeError(text))
            elif channel_id in self._home.channels:
                peer, channel = self._home.channels[channel_id]
                if report == EventKind.VIOLATED:
                    peer.link.breach(text)
                else:
                    peer.hang_up(channel, text)

    def _handler_for(self, link: Connection, hello: Message) -> Handler:
        if hello.get("role") == "caller":
            return Answerer(self._reactor, link, self)
        return Peer(self._home, link)

    def _refused(self, address: str, error: TransferError) -> None:
        self._meter.metrics.refused.labels(error.reason).inc()
        self._life.last_refused_peer = f" (last refused: {address}, {error})"
        log.warning("refused %s: %s", address, error, extra={"peer": address})

    def _crashed(self, cause: BaseException) -> None:
        log.error("a background thread failed", exc_info=cause)
        if not self._crash:
            self._crash = TransferError("internal", f"a background thread failed: {cause!r}")
            self._life.refusal = self._crash
            self._reactor.soon(self._shut_down, self._crash)

    def _shut_down(self, error: TransferError) -> None:
        for attempt in list(self._life.live.values()):
            self._life.fail(attempt, error)
        self._switchboard.hang_up(error)

    def _release(self) -> None:
        self._reactor.loop.remove_reader(self._home.local.outbox.fd)
        self._switchboard.close()
        self._undo.close()

    def _refresh_metrics(self) -> None:
        with self._reactor:
            self._meter.refresh()


def read_addresses(name: str, given: str | Sequence[str] | None) -> list[str]:
    if given is None:
        return []
    listed = list(given) if isinstance(given, (list, tuple)) else [given]
    if not listed:
        raise ValueError(f"{name} lists no address")
    for address in listed:
        if not (_port_of(address) if isinstance(address, str) else parse_address(address)):
            raise ValueError(f"{name} cannot have port 0, as in {address!r}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{name} lists an address twice: {listed}")
    return listed  # type: ignore[return-value]


@lru_cache(MAX_PEERS)
def _port_of(address: str) -> int:
    return parse_address(address)[1]


def _listening_place(listen: str, protected: bool) -> tuple[str, int]:
    host, port = parse_address(listen)
    ip = resolve(host)
    if not (protected or is_loopback(ip)):
        raise ValueError(
            f"listening on {listen}, beyond loopback, needs a secret of at least "
            f"{auth.MIN_SECRET_BYTES} bytes (also read from KVXFER_SECRET), "
            "or an explicit `insecure`"
        )
    return ip, port


def _state(attempt: Any) -> str:
    if attempt.error:
        return "stopping"
    if not attempt.transfer:
        return "offered"
    return "moving" if any(leg.job or leg.moved for leg in attempt.legs.values()) else "waiting"
