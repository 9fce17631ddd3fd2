"""One program's requests for blocks, which may have to wait for them."""

from concurrent.futures import Future

from kvxfer.attached.messages import Allocate
from kvxfer.attached.owned_blocks import OwnedBlocks
from kvxfer.control.reactor import Reactor
from kvxfer.control.rpc import Call
from kvxfer.daemon.allocator import BlockAllocator, Table
from kvxfer.errors import TransferError
from kvxfer.util import checks


class Allocations:
    """Used under the endpoint's lock, as is all that frees blocks."""

    def __init__(self, reactor: Reactor, allocator: BlockAllocator, owned: OwnedBlocks) -> None:
        self._reactor, self._allocator, self._owned = reactor, allocator, owned
        self._waiting: dict[Future[list[Table]], Call[Allocate]] = {}

    def request(self, call: Call[Allocate]) -> None:
        count, seconds = checks.integer("count", call.request.count, 1), call.request.seconds
        if tables := self._allocator.take([count]):
            return self._give(call, tables[0])
        if not seconds:
            raise self._full(count, 0)

        def decided(_: object) -> None:
            self._reactor.soon(timer.cancel)
            if self._waiting.pop(granted, None):
                self._give(call, granted.result()[0])

        def expire() -> None:
            self._fail(granted, self._full(count, seconds))

        granted = self._allocator.reserve([count])
        timer = self._reactor.loop.call_later(seconds, self._reactor.guarded, expire)
        self._waiting[granted] = call
        granted.add_done_callback(decided)

    def fail_all(self, error: TransferError) -> None:
        for granted in reversed(list(self._waiting)):  # or the next would be let in
            self._fail(granted, error)

    def _fail(self, granted: Future[list[Table]], error: TransferError) -> None:
        if call := self._waiting.pop(granted, None):
            call.fail(error)
            granted.cancel()

    def _give(self, call: Call[Allocate], blocks: Table) -> None:
        self._owned.add(blocks)
        call.reply(blocks.tolist())

    def _full(self, count: int, seconds: float) -> TransferError:
        pool = self._allocator
        waited = f" after {seconds:g} s" if seconds else ""
        ahead = ", but earlier requests wait for them" if pool.free_blocks >= count else ""
        return TransferError(
            "limit",
            f"the pool is full{waited}: {count} blocks were asked for, and {pool.free_blocks} of"
            f" its {pool.num_blocks} are free{ahead}",
        )
