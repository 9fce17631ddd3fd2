"""The prefill end."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry

from kvxfer.cache.kvcache import KVCache
from kvxfer.cache.memory import Placement
from kvxfer.control.auth import Secret
from kvxfer.endpoint.local import Endpoint, read_addresses
from kvxfer.endpoint.publishing import Announcing
from kvxfer.endpoint.transfer import Transfer, leases_of
from kvxfer.errors import rejection
from kvxfer.native import _core
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import Blocks, read_tables
from kvxfer.protocol.sending import Send, Sending
from kvxfer.protocol.wire import Tag, check_tag
from kvxfer.settings import Network
from kvxfer.transport.base import Resources
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS, MAX_TRANSFERS


class SendCall(NamedTuple):
    """The arguments of `send`, checked."""

    id: str
    to: list[str]
    tables: Tables
    num_tokens: int
    timeout: float
    tag: Tag
    upto: int
    has_payload: bool


def check_send(pool: Placement, listening: bool, *arguments: Any) -> SendCall:
    id, to, blocks, num_tokens, timeout, tag, upto, has_payload = arguments
    checks.transfer_id(id)
    num_tokens = checks.integer("num_tokens", num_tokens, 1, MAX_TOKENS)
    upto = num_tokens if upto is None else checks.integer("upto", upto, 1, num_tokens)
    timeout = checks.seconds("timeout", timeout)
    check_tag(tag)
    addresses = read_addresses("to", to)
    if not addresses and not listening:
        raise ValueError("send needs `to`, unless the Sender was made with `listen`")
    tables = read_tables(pool, blocks, num_tokens, 0, upto)
    return SendCall(id, addresses, tables, num_tokens, timeout, tag, upto, bool(has_payload))


class Sender(Endpoint[Send]):
    """Sends requests' blocks from a pool. Thread-safe; only `connect`, `drain` and `close` block.

    transport: `auto`, or one that must then work: `rdma`, `cuda-ipc`, `shm`, `tcp`.
    secret: text or bytes, two of them during a rotation, or the `Path` of a file with one a line.
        Default: KVXFER_SECRET. Listening beyond loopback needs one, or `insecure`.
    listen: "host:port" at which receivers ask for sends that have no `to`.
    checksum: compare each layer's source and destination. One end asking is enough.
    registry: where the metrics go. Default: prometheus_client's global one.
    trace: fill in each transfer's `spans`.

    Raises ValueError for a bad argument, and SetupError for what this host lacks.
    """

    _sending = True
    _life: Sending

    def __init__(
        self,
        cache: KVCache,
        transport: str = "auto",
        secret: Secret = None,
        *,
        listen: str | None = None,
        insecure: bool = False,
        checksum: bool = False,
        network: Network | None = None,
        registry: CollectorRegistry | None = None,
        trace: bool = False,
    ) -> None:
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
        )

    def send(
        self,
        id: str,
        to: str | Sequence[str] | None = None,
        blocks: Blocks | None = None,
        num_tokens: int | None = None,
        timeout: float = 30,
        *,
        tag: Tag = None,
        upto: int | None = None,
        has_payload: bool = False,
    ) -> Transfer:
        """Offer a request's cache; each layer leaves once it is announced by `ready`.

        `blocks[i]` holds the tokens from `i * block_size` on. Do not change or free an announced
        layer's blocks until the transfer is done. `to` is an address, or one for each decode rank;
        without it, receivers ask by `expect(source=...)`. Every prefill rank makes the same call.
        `tag` and `num_tokens` must equal the receiver's. For chunked prefill, `upto` is where the
        first chunk ends; `Transfer.extend` begins each later one. `has_payload` promises a call
        of `Transfer.set_payload`.
        """
        arguments = id, to, blocks, num_tokens, timeout, tag, upto, has_payload
        return self._send(check_send(self.cache.memory.placement, bool(self.address), *arguments))

    def ready(self, layer: int, transfers: Iterable[Transfer]) -> None:
        """`Transfer.ready` for a batch, with one event. On a ValueError none is announced."""
        self._announce(layer, leases_of(transfers))

    def reject(self, id: str, why: str = "") -> None:
        """Say that an id will not be sent, so that receivers which ask for it fail at once."""
        checks.transfer_id(id)
        with self._reactor:
            self._life.reject(id, rejection(id, why))

    def _send(self, call: SendCall, leased: tuple[int, int] | None = None) -> Transfer:
        """`leased` is the slot and generation in which another process announces the layers."""
        with self._reactor:
            send = self._life.prepare(call.id)
            lease = _core.ProgressSlot() if leased else self._announcing.open(call.upto)
            transfer = Transfer(call.id, self, lease)
            send.num_tokens, send.upto, send.tag = call.num_tokens, call.upto, call.tag
            send.tables, send.has_payload = call.tables, call.has_payload
            if lease.is_open:
                send.slot, send.generation = lease.slot, lease.generation
            elif leased and not self._closed:
                send.slot, send.generation = leased
            self._begin(send, transfer, call.timeout, call.to)
        return transfer

    def _make_life(self, local: Resources) -> Sending:
        assert local.board is not None
        board, pool = local.board.native, local.memory.placement
        self._announcing = Announcing(
            board, range(MAX_TRANSFERS), pool, self._watcher, self._stream
        )
        self._announce = self._announcing.announce
        return Sending(time.monotonic, self._ended, board)

    def _extend(self, transfer: Transfer, blocks: Blocks, upto: int) -> None:
        with self._reactor:
            if (send := self._attempt_of(transfer)) and not send.error:
                tables = self._announcing.next_chunk(
                    transfer, send.tables, blocks, send.num_tokens, upto
                )
                self._life.extend(send, tables, int(upto))

    def _set_payload(self, transfer: Transfer, payload: bytes) -> None:
        with self._reactor:
            if send := self._attempt_of(transfer):
                if not send.has_payload or send.payload is not None:
                    raise ValueError("set_payload is for a send with has_payload=True, and once")
                self._life.set_payload(send, payload)

    def _release(self) -> None:
        self._announcing.retire()
        super()._release()

    def _ended(self, attempt: Send) -> None:
        self._announcing.close(attempt.transfer._lease)
        super()._ended(attempt)
