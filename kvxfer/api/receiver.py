"""The decode end."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry

from kvxfer.cache.kvcache import KVCache
from kvxfer.cache.memory import Placement
from kvxfer.control.auth import Secret
from kvxfer.endpoint.local import Endpoint, read_addresses
from kvxfer.endpoint.transfer import Offer, Transfer
from kvxfer.errors import TransferError, rejection
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import Blocks, Reservations, read_tables
from kvxfer.protocol.receiving import Receive, Receiving
from kvxfer.protocol.wire import Tag, check_tag
from kvxfer.settings import Network
from kvxfer.transport.base import Resources
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS

_REJECT_PATIENCE_SECONDS = 30


class ExpectCall(NamedTuple):
    """The arguments of `expect`, checked."""

    id: str
    tables: Tables
    num_tokens: int
    skip: int
    timeout: float
    tag: Tag
    source: list[str]


def check_expect(pool: Placement, listening: bool, *arguments: Any) -> ExpectCall:
    id, blocks, num_tokens, skip_tokens, timeout, tag, source = arguments
    checks.transfer_id(id)
    num_tokens = checks.integer("num_tokens", num_tokens, 1, MAX_TOKENS)
    skip = checks.integer("skip_tokens", skip_tokens, 0, num_tokens)
    timeout = checks.seconds("timeout", timeout)
    check_tag(tag)
    addresses = read_addresses("source", source)
    if not addresses and not listening:
        raise ValueError("expect needs `source`, as the Receiver was made with listen=None")
    for group in pool.spec.held_groups if 0 < skip < num_tokens else ():
        if group.opaque and not group.state and skip % group.block_size:
            raise ValueError(
                f"skip_tokens must be whole blocks of {group.block_size} in the layout "
                f"{group.layout!r}, not {skip}"
            )
    tables = read_tables(pool, blocks, num_tokens, skip, num_tokens)
    return ExpectCall(id, tables, num_tokens, skip, timeout, tag, addresses)


class Receiver(Endpoint[Receive]):
    """Receives blocks into a pool. Thread-safe; only `connect`, `drain` and `close` block.

    listen: "host:port", port 0 for any; or None if every `expect` names its `source`.
    on_offer: called with each new Offer, on any thread. It may use the API, but must not block.
    copy_at_end: on shm and cuda-ipc, copy once, after the last layer. Two processes on one GPU
        take turns, so a copy for each layer would interrupt the prefill each time. None chooses
        for each sender: true if its pool is on the same GPU.

    The other arguments, and the errors, are as for Sender.
    """

    _sending = False
    _life: Receiving

    def __init__(
        self,
        cache: KVCache,
        listen: str | None = "127.0.0.1:0",
        transport: str = "auto",
        secret: Secret = None,
        *,
        insecure: bool = False,
        checksum: bool = False,
        network: Network | None = None,
        registry: CollectorRegistry | None = None,
        trace: bool = False,
        on_offer: Callable[[Offer], object] | None = None,
        copy_at_end: bool | None = False,
    ) -> None:
        self._on_offer = on_offer
        self._gates: dict[int, Receive] = {}
        self._gate_tickets = itertools.count(1)
        super().__init__(
            cache,
            listen=listen,
            transport=transport,
            secret=secret,
            insecure=insecure,
            checksum=checksum,
            network=network,
            registry=registry,
            trace=trace,
            copy_at_end=copy_at_end,
        )

    def expect(
        self,
        id: str,
        blocks: Blocks,
        num_tokens: int,
        skip_tokens: int = 0,
        timeout: float = 30,
        *,
        tag: Tag = None,
        source: str | Sequence[str] | None = None,
    ) -> Transfer:
        """Reserve blocks for a request. They are written once the current CUDA stream gets here.

        Do not read, write or free them until the transfer is done. The first `skip_tokens` are
        here already, and are neither sent nor written; with all of them here, it ends at once.
        `tag` and `num_tokens` must equal the sender's. `source` lists every prefill rank's
        address, if they listen and were not told ours.
        """
        arguments = id, blocks, num_tokens, skip_tokens, timeout, tag, source
        call = check_expect(self.cache.memory.placement, bool(self.address), *arguments)
        with self._reactor:
            ticket = next(self._gate_tickets)
            gated = not self._closed and not self._watcher.gate(self._stream(), ticket)
            return self._expect(call, ticket if gated else None)

    def offers(self) -> list[Offer]:
        """Return the sends that nobody expects yet, oldest first."""
        with self._reactor:
            waiting = [r for r in self._life.live.values() if not (r.transfer or r.error)]
            return [Offer(each.id, each.num_tokens, each.tag) for each in waiting]

    def reject(self, id: str, why: str = "", *, source: str | Sequence[str] | None = None) -> None:
        """Turn a send down, now or when it comes. Listening senders in `source` are told."""
        checks.transfer_id(id)
        addresses = read_addresses("source", source)
        with self._reactor:
            try:
                peers = self._dial(addresses, _REJECT_PATIENCE_SECONDS)
            except TransferError:  # closed; the senders' deadlines take over
                peers = []
            self._life.reject(id, rejection(id, why), peers)

    def _expect(self, call: ExpectCall, gate: int | None) -> Transfer:
        """Under the lock. With a `gate`, nothing is written until `_gate_passed` names it."""
        receive = self._life.prepare(call.id)
        receive.reserved = self._reservations.reserve(call.tables, call.num_tokens, call.skip)
        receive.num_tokens, receive.skip, receive.tag = call.num_tokens, call.skip, call.tag
        receive.tables, receive.gated = call.tables, gate is not None
        if gate is not None:
            self._gates[gate] = receive
        transfer = Transfer(call.id, self)
        self._begin(receive, transfer, call.timeout, call.source)
        return transfer

    def _make_life(self, local: Resources) -> Receiving:
        self._reservations = Reservations(local.memory.placement)
        return Receiving(time.monotonic, self._ended, self._offered, self.cache.spec)

    def _offered(self, receive: Receive) -> None:
        if self._on_offer:
            self._reactor.defer(self._on_offer, Offer(receive.id, receive.num_tokens, receive.tag))

    def _gate_passed(self, ticket: int) -> None:
        if receive := self._gates.pop(ticket, None):
            self._life.ungate(receive)

    def _ended(self, attempt: Receive) -> None:
        self._reservations.release(attempt.reserved)
        if not attempt.error:
            attempt.transfer.payload = attempt.payload
        super()._ended(attempt)
