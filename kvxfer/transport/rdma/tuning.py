"""How pieces are cut and when they are packed. Both ends must agree on the sizes."""

from collections.abc import Sequence

from kvxfer.native import _core
from kvxfer.transport.base import Channel
from kvxfer.util.cores import CORES

PACK_UP_TO = 4096  # of mean fragment: smaller writes cannot fill a fast NIC
DIRECT_BYTES = 4 << 20
PACKED_BYTES = 1 << 20
SPIN_NS = 50_000 if CORES >= 8 else 0


def build(channel: Channel, peer_addresses: Sequence[int] | None, *, staged: bool) -> _core.Channel:
    """Make the native channel. `staged`: a NIC cannot reach one of the two pools."""
    channel.remote_writes = True
    return channel.build(
        peer_addresses=peer_addresses,
        pack_below=2**63 if staged else PACK_UP_TO + 1,
        direct_bytes=DIRECT_BYTES,
        packed_bytes=PACKED_BYTES,
        spin_ns=SPIN_NS,
    )
