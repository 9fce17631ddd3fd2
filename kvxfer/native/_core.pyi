from collections.abc import Sequence

NUM_BELLS: int
BELL_BYTES: int

class EventQueue:
    @property
    def fd(self) -> int: ...
    def take(self) -> list[tuple[int, int, int, str]]: ...

class Device:
    def __init__(self, context: int, move: int, checksum: int, needs_flush: bool, /) -> None: ...

class Buffer:
    address: int
    size: int
    def __init__(self, device: Device | None, size: int) -> None: ...

class StreamWatcher:
    def __init__(self, device: Device | None, outbox: EventQueue) -> None: ...
    def gate(self, stream: int, ticket: int, /) -> bool: ...
    def stop(self) -> None: ...

class Poller:
    rounds: int
    def next_round(self) -> None: ...
    def until_readable(self, fd: int, deadline_ns: int, /) -> bool: ...
    def until_next_round(self, seen: int, deadline_ns: int, /) -> bool: ...

def segments(
    src_table: object,
    dst_table: object,
    src_size: int,
    dst_size: int,
    opaque: bool,
    first: int,
    low: int,
    high: int,
    count: int,
    /,
) -> bytes: ...
def narrow(table: object, start: int, stop: int, num_blocks: int, /) -> bytes | None:
    """Return `table[:stop]` as int32, if the entries from `start` on are in range.

    It must be a list of ints, or a buffer of int32 or int64.
    """

def send_packet(fd: int, data: bytes, /) -> bool: ...
def receive_packet(fd: int, /) -> bytes | None:
    """Return None if no packet waits, and no bytes once the peer has gone."""

class ProgressTable:
    def __init__(self, slots: int, bells: int, num_slots: int, num_layers: int, /) -> None: ...
    @staticmethod
    def slot_bytes(num_layers: int, /) -> int: ...
    def revoke(self, slot: int, /) -> None: ...
    def subscribe(self, slot: int, bell: int, /) -> None: ...

class ProgressSlot:
    is_open: bool
    slot: int
    generation: int
    upto: int
    round_complete: bool

class Publisher:
    def __init__(
        self, board: ProgressTable, layers: Sequence[int], watcher: StreamWatcher, /
    ) -> None: ...
    def open(self, slot: int, upto: int, /) -> ProgressSlot: ...
    def close(self, lease: ProgressSlot, /) -> None: ...
    def announce(self, layer: int, leases: Sequence[ProgressSlot], stream: int, /) -> None: ...

class Job:
    nbytes: int
    wire_seconds: float
    def checksums(self) -> list[int]: ...
    def spans(self) -> list[tuple[float, float]]: ...

class Channel:
    def __init__(
        self,
        *,
        id: int,
        shapes: Sequence[Sequence[int]],
        layers: Sequence[tuple[int, int, Sequence[tuple[int, int, int]]]],
        board: ProgressTable | None,
        bell: int,
        device: Device | None,
        outbox: EventQueue,
        sending: bool,
        checksum: bool,
        both_sides: bool,
        pack_below: int,
        direct_bytes: int,
        packed_bytes: int,
        spin_ns: int,
        inline_bytes: int,
        copy_at_end: bool,
    ) -> None: ...
    def add_pull_lane(self) -> None: ...
    def add_checksum_lane(self) -> None: ...
    def add_socket_lane(self, fd: int, /) -> None: ...
    def add_ring_lane(self, address: int, size: int, /) -> None: ...
    def start(
        self, ticket: int, totals: Sequence[int], slot: int, generation: int, layer: int, /
    ) -> Job: ...
    def append(self, job: Job, group: int, segments: bytes, /) -> None: ...
    def cancel(self, ticket: int, /) -> bool: ...
    def stop(self) -> None: ...
    def counters(self) -> list[list[int]]: ...

_Span = tuple[int, int, int, int]  # address, size, iova, key

class QueuePair:
    SEND_DEPTH: int
    RECEIVE_DEPTH: int
    number: int
    def __init__(self, ibv_qp: int, /) -> None: ...
    def connect(
        self,
        *,
        port: int,
        gid_index: int,
        mtu: int,
        traffic_class: int,
        service_level: int,
        timeout: int,
        psn: int,
        routed: bool,
        writable: bool,
        peer_gid: Sequence[int],
        peer_lid: int,
        peer_number: int,
        peer_psn: int,
    ) -> None: ...
    def probe(self, source: _Span, target: _Span, seconds: float, /) -> bool: ...
    def await_probe(self, seconds: float, /) -> bool: ...

def mailbox_bytes(channel: Channel, /) -> int: ...
def add_rdma_sending_lane(
    channel: Channel,
    queue: QueuePair,
    mailbox: _Span,
    peer_mailbox: _Span,
    pool: Sequence[_Span],
    peer_pool: Sequence[_Span],
    max_write: int,
    /,
) -> None: ...
def add_rdma_receiving_lane(channel: Channel, queue: QueuePair, mailbox: _Span, /) -> None: ...
def rdma_stand_ins(write: int, /) -> list[QueuePair]: ...
