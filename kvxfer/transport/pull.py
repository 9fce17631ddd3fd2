"""What shm and cuda-ipc share: the receiver maps the sender's progress table and pool."""

import os
from collections.abc import Callable, Iterable, Sequence

from kvxfer.native import _core
from kvxfer.protocol.choice import Mode
from kvxfer.transport import tuning
from kvxfer.transport.base import Builder, Channel, Exchange, Unusable
from kvxfer.transport.fd_passing import FdPasser
from kvxfer.transport.progress_table import MARK


async def offer_pool(
    exchange: Exchange, builder: Builder, passer: FdPasser, detail: str, fds: Iterable[int]
) -> Channel:
    """The sender's half. `fds` opens the pool's descriptors one by one, as they are passed."""
    table = builder.resources.progress_table
    assert table is not None

    def give() -> None:
        passer.give(table.slots.read_only_fd())
        passer.give(os.dup(table.doorbells.fd))
        for fd in fds:
            passer.give(fd)

    await passer.run(give)
    doorbell = table.take_doorbell(builder.undo)
    await exchange({"bell": doorbell, "mark": table.doorbells.map[MARK]})
    numbers = tuning.checksum_only(builder.layout)
    channel = builder.build(
        Mode.PULL, numbers, detail, peer_doorbell=doorbell, control_socket=passer.socket
    )
    if builder.checksum:  # our workers only sum the source
        channel.native.add(_core.pull_path(channel.native))
    return channel


async def pull_pool(
    exchange: Exchange,
    builder: Builder,
    passer: FdPasser,
    detail: str,
    map_pool: Callable[[], Sequence[int]],
) -> Channel:
    """The receiver's half. `map_pool` returns where each of the sender's regions is mapped."""
    slots, doorbells, addresses = await passer.run(
        lambda: (passer.take_mapping(), passer.take_mapping(writable=True), map_pool())
    )
    layout, num_layers = builder.layout, len(builder.layout.src.spec.held_layers)
    table = _core.view_table(slots.map, doorbells.map, num_layers)
    builder.undo.callback(table.close)
    theirs = await exchange({})
    if theirs["mark"] != doorbells.map[MARK]:
        raise Unusable("a test read of the sender's memory gave other bytes")
    pool, spin_ns = builder.resources.workers.pool, tuning.pull_spin_ns(layout)
    watch = _core.ProgressWatch(pool, table, int(theirs["bell"]), spin_ns)
    builder.undo.callback(watch.close)
    channel = builder.build(
        Mode.PULL,
        tuning.pull_on_gpu(layout) if layout.dst.on_gpu else tuning.pull_on_host(layout),
        detail,
        peer_addresses=addresses,
        peer_progress=watch,
        peer_slots=slots.size // _core.slot_bytes(num_layers),
        control_socket=passer.socket,
    )
    for _ in range(1 if layout.dst.on_gpu else tuning.PULL_PATHS):
        channel.native.add(_core.pull_path(channel.native))
    return channel
