"""A model of the native channel, in which each step of a lane happens when the world says so.

There are three kinds: the receiver pulls (shm, cuda-ipc), frames go down a stream (tcp, the ring),
or the sender's NIC writes (rdma).
"""

import itertools
import struct
import zlib
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from kvxfer.native import EventKind

KINDS = ("pull", "stream", "write")
_ids = itertools.count(1)

# The fields of a `Segment` in native/box.h.
SRC_BLOCK, SRC_ROW, DST_BLOCK, DST_ROW, ROWS, _, END = range(7)


@dataclass(eq=False)
class Job:
    ticket: int
    remaining: int
    slot: object
    generation: int
    sums: list
    id: str = ""
    segments: list = field(default_factory=list)
    taken: set = field(default_factory=set)
    in_flight: int = 0
    cancelled: bool = False
    nbytes: int = 0
    wire_seconds: float = 0.0

    def checksums(self):
        return self.sums


class Channel:
    """One end's half. It is its own `native`."""

    def __init__(self, peer, number, kind, checksum):
        self.id, self.number, self.native = next(_ids), number, self
        self.peer, self.node, self.layout = peer, peer.node, peer.layout
        self.transport, self.checksum = kind, checksum
        self.pulled, self.remote_writes = kind == "pull", kind == "write"
        self.bell, self.peer_bell = 0, 1 if self.pulled and self.node.sending else None
        self.peer_slots, self.pulled_bytes = 1 << 20, 0
        self.is_open = self.stopped = self.broken = False
        self.far = None
        self._jobs = {}
        self._work = deque()  # the next steps of pieces in flight
        self._flights = deque()  # written, and waiting for their credits
        self._packets = deque()  # on their way to our NIC
        self._arrivals = deque()

    def start(self, ticket, totals, slot, generation, layer):
        assert not self.stopped and ticket not in self._jobs and all(totals)
        board = (self if self.node.sending else self.far).node.board
        slot = board[slot] if self.node.sending or self.pulled else None
        layers = len(self.layout.layers)
        self._jobs[ticket] = job = Job(ticket, totals[0] * layers, slot, generation, [0] * layers)
        return job

    def append(self, job, overlap, segments):
        job.segments += struct.iter_unpack("7I", segments)
        if job.segments and not job.id:
            job.id = self.node.owners[
                job.segments[0][SRC_BLOCK if self.node.sending else DST_BLOCK]
            ]

    def cancel(self, ticket):
        if job := self._jobs.get(ticket):
            job.cancelled = True
            if not job.in_flight:
                del self._jobs[ticket]
                return True
        return False

    def stop(self):
        """What has left our NIC still travels, but nothing more reaches it."""
        self.stopped = True
        if self.far and not self.pulled:
            self.far._arrivals.append(self.far.notice_break)

    def snap(self, survivors):
        """The data path breaks. This end notices; `survivors` packets are still under way."""
        self.broken = True
        while len(self.far._packets) > survivors:
            self.far._packets.pop()
        self._arrivals.append(self.notice_break)

    def notice_break(self):
        self.node.reports.append(partial(self.peer.hang_up, self))

    def nic_steps(self):
        """These go on while the process is frozen."""
        if self._packets and not self.stopped:
            yield lambda: self._packets.popleft()()

    def lane_steps(self):
        if self.stopped:
            return
        for queue in self._work, self._arrivals:
            if queue:
                yield lambda queue=queue: queue.popleft()()
        drives = self.checksum or not self.node.sending if self.pulled else self.node.sending
        for job in self._jobs.values() if drives and len(self._work) < 2 else ():
            if piece := self._next_piece(job):
                yield partial(self._take, job, piece)

    def _next_piece(self, job):
        for piece in itertools.product(range(len(self.layout.layers)), range(len(job.segments))):
            announced = job.segments[piece[1]][END] <= job.slot.levels[piece[0]]
            if announced and piece not in job.taken and not job.cancelled:
                return piece
        return None

    def _take(self, job, piece):
        job.taken.add(piece)
        job.in_flight += 1
        self._work.append(partial(self._send if self.node.sending else self._pull, job, piece))

    def _pull(self, job, piece):
        # The one read that may come after the sender's end. It must never be confirmed.
        values = self.far.node.read(None, self._places(job, piece, SRC_BLOCK, SRC_ROW))
        self._land(job, piece, values)

    def _send(self, job, piece):
        values = self.node.read(job.id, self._places(job, piece, SRC_BLOCK, SRC_ROW))
        finish = partial(self._finish, job, piece, values)
        if self.remote_writes:
            self._flights.append(finish)
            places = self._places(job, piece, DST_BLOCK, DST_ROW)
            self._post(partial(self.far._written, job.id, job.ticket, piece, places, values))
            return
        if not self.pulled:  # a cancelled sender completes its frame with zeros
            sent = [0] * len(values) if job.cancelled else values
            self._post(partial(self.far._queue_frame, job.ticket, piece, sent))
        self._work.append(finish)

    def _post(self, packet):
        if not self.broken:
            self.far._packets.append(packet)

    def _written(self, id, ticket, piece, places, values):
        self.node.write(id, places, values)
        self._queue_frame(ticket, piece, values)

    def _queue_frame(self, *frame):
        self._arrivals.append(partial(self._claim, *frame))

    def _claim(self, ticket, piece, values):
        if (job := self._jobs.get(ticket)) and not job.cancelled:
            assert piece not in job.taken
            job.taken.add(piece)
            job.in_flight += 1
            after = self._finish if self.remote_writes else self._land
            self._work.append(partial(after, job, piece, values))
        if self.remote_writes:
            credit = partial(self.far._arrivals.append, lambda: self.far._flights.popleft()())
            self._work.append(partial(self._post, credit))

    def _land(self, job, piece, values):
        self.node.write(job.id, self._places(job, piece, DST_BLOCK, DST_ROW), values)
        self._work.append(partial(self._finish, job, piece, values))

    def _finish(self, job, piece, values):
        job.sums[piece[0]] += zlib.crc32(repr(values).encode())
        job.nbytes += len(values)
        job.remaining -= 1
        job.in_flight -= 1
        revoked = job.slot and job.slot.generation != job.generation
        if job.in_flight or (job.remaining and not job.cancelled and not revoked):
            return
        del self._jobs[job.ticket]
        report = (
            EventKind.STOPPED
            if job.cancelled
            else EventKind.REVOKED
            if revoked
            else EventKind.MOVED
        )
        self.node.reports.append(partial(self.node.life.job_ended, self.id, job.ticket, report))

    def _places(self, job, piece, block, row):
        layer, segment = self.layout.layers[piece[0]].number, job.segments[piece[1]]
        heads = self.layout.overlaps[0].heads
        rows = range(segment[row], segment[row] + segment[ROWS])
        return [(segment[block], each, layer, head) for each in rows for head in heads]
