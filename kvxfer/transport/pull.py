"""What shm and cuda-ipc share: the receiver maps the sender's board and pool, and copies."""

import os
from collections.abc import Callable, Sequence

from kvxfer.native import _core
from kvxfer.transport.base import Channel, Talk, Unusable
from kvxfer.transport.fd_passing import Handover
from kvxfer.transport.progress_table import read_mark, view_board

_CHECKSUM_PIECE_BYTES = 16 << 20
_INLINE_BYTES = 128 << 10  # copied in less time than it takes to wake a thread


async def offer_pool(
    talk: Talk, channel: Channel, handover: Handover, give_pool: Callable[[], None]
) -> None:
    """The sender's half. It runs no lane, unless to sum its source."""
    board = channel.local.board
    assert board is not None

    def give() -> None:
        handover.give(board.slots.read_only_fd())
        handover.give(os.dup(board.bells.fd))
        give_pool()

    await handover.run(give)
    # The receiver's lanes wait on a bell of their own, since a ring wakes just one lane.
    channel.peer_bell = board.take_bell(channel.resources)
    await talk.swap({"bell": channel.peer_bell, "mark": read_mark(board.bells)})
    channel.pulled = True
    native = channel.build(direct_bytes=_CHECKSUM_PIECE_BYTES)
    if channel.checksum:
        native.add_checksum_lane()


async def pull_pool(
    talk: Talk,
    channel: Channel,
    handover: Handover,
    map_pool: Callable[[], Sequence[int]],
    *,
    lanes: int,
    piece_bytes: int,
    spin_ns: int,
) -> None:
    """The receiver's half. `map_pool` returns where each of the sender's regions is mapped."""

    def take() -> tuple[_core.ProgressTable, bytes, Sequence[int]]:
        slots = handover.take_mapping(channel.resources)
        bells = handover.take_mapping(channel.resources, writable=True)
        num_layers = len(channel.layout.src.spec.held_layers)
        channel.peer_slots = slots.size // _core.ProgressTable.slot_bytes(num_layers)
        return view_board(slots, bells, num_layers), read_mark(bells), map_pool()

    board, mark, addresses = await handover.run(take)
    theirs = await talk.swap({})
    if theirs["mark"] != mark:
        raise Unusable("a test read of the sender's memory gave other bytes")
    channel.pulled = True
    native = channel.build(
        peer_addresses=addresses,
        peer_board=(board, theirs["bell"]),
        direct_bytes=piece_bytes,
        spin_ns=spin_ns,
        inline_bytes=0 if channel.any_gpu else _INLINE_BYTES,
    )
    for _ in range(lanes):
        native.add_pull_lane()
