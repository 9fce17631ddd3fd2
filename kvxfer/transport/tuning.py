"""Every number that decides how fast a channel is. `native/tuning.h` has the rules they feed.

The two sides of a stream or a queue pair must agree on the sizes of slices, so those are part of
the protocol.
"""

from typing import Any

from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.util.cores import CORES, POLL_NS

_KIB, _MIB, _MILLISECOND = 1 << 10, 1 << 20, 1_000_000
_ALWAYS = 2**63

WORKERS = TCP_STREAMS = min(max(CORES // 2, 2), 8)
PULL_PATHS = min(WORKERS, CORES)
RINGS = min(max(CORES // 4, 1), 4)
RING_BYTES = 4 * _KIB + 2 * _MIB
SPIN_NS = 50_000 if CORES >= 8 else 0
"""How long a sender looks for the next layer, and an RDMA path for the next arrival."""
BATCH_FROM = 32 * _KIB
"""The copy engines move fragments of half this size at half the speed of TCP."""
RDMA_PACKED_BOUNDS = _MIB, 16 * _MIB
"""Of the size of a packed slice, as a peer may ask for it. The first release has the least."""
_PACKED_ON_GPU = 4 * _MIB
RDMA_RING_BYTES = 4 * _PACKED_ON_GPU
_STAGED_FRAME, _LONGEST_FRAME = 2 * _MIB, 4 * _MIB


def pool() -> _core.PoolTuning:
    staging = _core.StagingTuning(BATCH_FROM, scratch_bytes=_LONGEST_FRAME)
    # All the workers together can take the cores that an engine needs between two tokens.
    return _core.PoolTuning(
        WORKERS, max(WORKERS // 2, 1), patience=8, turn_bytes=64 * _KIB, staging=staging
    )


def pull_spin_ns(layout: LayoutMap) -> int:
    """How long a receiver that pulls looks for the next layer before it sleeps."""
    if layout.dst.on_gpu:
        return max(POLL_NS, 300_000)
    return 30_000 if CORES > 4 else 0


def pull_on_host(layout: LayoutMap) -> _core.Tuning:
    """What is copied inline takes less time than it does to wake a thread."""
    return _fit(layout, _MIB, inline_bytes=128 * _KIB)


def pull_on_gpu(layout: LayoutMap) -> _core.Tuning:
    """Slices are large, so that all published layers leave together, yet a cancel is prompt.

    Three keep the GPU busy. With more, layers would leave one by one instead of together.
    """
    return _fit(layout, 256 * _MIB, depth=3)


def checksum_only(layout: LayoutMap) -> _core.Tuning:
    return _fit(layout, 16 * _MIB)


def stream(layout: LayoutMap, *, sending: bool, staged: bool) -> _core.Tuning:
    """For small fragments, one copy into a buffer costs less than the kernel's work for each.

    With a GPU each frame costs a launch and a wait, so frames are larger. Those of the first
    release are larger still.
    """
    frame = _MIB
    if layout.src.on_gpu or layout.dst.on_gpu:
        frame = _STAGED_FRAME if sending else _LONGEST_FRAME
    pack_below, depth = (_ALWAYS, 2) if staged else (_KIB, 1)
    return _fit(layout, frame, frame, pack_below=pack_below, depth=depth, spin_ns=10_000)


def waking_bytes(layout: LayoutMap) -> int:
    """How much of a frame a TCP reader lets arrive before it wakes.

    That is faster, but keeps more cores busy at once, which slows an engine beside a GPU pool.
    """
    return 0 if layout.dst.on_gpu else 512 * _KIB


def rdma_packed_bytes(*, on_gpu: bool) -> int:
    """On a busy GPU each slice waits for a kernel to end. With less, direct writes would win."""
    return _PACKED_ON_GPU if on_gpu else _MIB


def rdma(layout: LayoutMap, packed_bytes: int) -> _core.Tuning:
    """Writes of up to 4 KiB cannot fill a fast NIC.

    The window follows the network's speed, so that a cancel drains soon on a slow one, and a slow
    NIC leaves the work to faster ones.
    """
    return _fit(
        layout,
        direct_bytes=4 * _MIB,
        packed_bytes=packed_bytes,
        pack_below=4 * _KIB + 1,
        spin_ns=SPIN_NS,
        least_window=_MIB,
        most_window=32 * _MIB,
        quick_credit_ns=5 * _MILLISECOND,
        slow_credit_ns=20 * _MILLISECOND,
    )


def _fit(layout: LayoutMap, direct_bytes: int, packed_bytes: int = 0, **rest: Any) -> _core.Tuning:
    least = layout.segment_bytes
    return _core.Tuning(max(direct_bytes, least), max(packed_bytes, least), **rest)
