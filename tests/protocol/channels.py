"""A model of the native channel, in which each step of a worker happens when the world says so.

There are three modes: the receiver pulls (shm, cuda-ipc), frames go down a stream (tcp, the ring),
or the sender's NIC writes (rdma).
"""

import itertools
import struct
import zlib
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvxfer.native import _core
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.state import ChannelState

# The fields of a `Segment` in native/strided_copy.h.
SRC_BLOCK, SRC_ROW, DST_BLOCK, DST_ROW, ROWS, _, END = range(7)


@dataclass(eq=False)
class Job:
    epoch: int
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


class Transport(NamedTuple):
    """What a negotiation comes to."""

    name: str
    mode: Mode
    merit: tuple
    degraded: bool = False


class Channel:
    """One side's half."""

    def __init__(self, connection, number):
        self.connection, self.number = connection, number
        self.node, self.layout = connection.node, connection.peer.layout
        self.checksum = connection.peer.checksum
        self.far = self.transport = self.native = None
        self.pulled = self.remote_writes = self.stopped = self.broken = False
        self._jobs = {}
        self._work = deque()  # the next steps of slices in flight
        self._flights = deque()  # written, and waiting for their credits
        self._packets = deque()  # on their way to our NIC
        self._arrivals = deque()

    def join(self, far, transport):
        self.far, far.far = far, self
        for half in (self, far) if transport else ():
            half.transport = transport
            half.pulled = transport.mode is Mode.PULL
            half.remote_writes = transport.mode is Mode.WRITE

    def open(self):
        name, mode, merit, degraded = self.transport
        self.native = _core.ChannelState(self.number, mode, name, self.checksum, 1 << 20)
        return ChannelState(self.number, name, merit, degraded, self.native)

    def start(self, epoch, totals, slot, generation):
        assert not self.stopped and epoch not in self._jobs and all(totals)
        table = (self if self.node.sending else self.far).node.progress_table
        slot = table[slot] if self.node.sending or self.pulled else None
        layers = len(self.layout.layers)
        self._jobs[epoch] = Job(epoch, totals[0] * layers, slot, generation, [0] * layers)

    def append(self, epoch, segments):
        if not (job := self._jobs.get(epoch)):
            return
        job.segments += struct.iter_unpack("7I", segments)
        if job.segments and not job.id:
            job.id = self.node.owners[
                job.segments[0][SRC_BLOCK if self.node.sending else DST_BLOCK]
            ]

    def cancel(self, epoch):
        if job := self._jobs.get(epoch):
            job.cancelled = True
            if not job.in_flight:
                self._job_ended(self._jobs.pop(epoch), moved=False)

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
        self.node.events.append(partial(self.connection.channel_broke, self.number))

    def nic_steps(self):
        """These go on while the process is frozen."""
        if self._packets and not self.stopped:
            yield lambda: self._packets.popleft()()

    def worker_steps(self):
        if self.stopped:
            return
        for queue in self._work, self._arrivals:
            if queue:
                yield lambda queue=queue: queue.popleft()()
        drives = self.checksum or not self.node.sending if self.pulled else self.node.sending
        for job in self._jobs.values() if drives and len(self._work) < 2 else ():
            if part := self._next_part(job):
                yield partial(self._take, job, part)

    def _next_part(self, job):
        for part in itertools.product(range(len(self.layout.layers)), range(len(job.segments))):
            published = job.segments[part[1]][END] <= job.slot.watermarks[part[0]]
            if published and part not in job.taken and not job.cancelled:
                return part
        return None

    def _take(self, job, part):
        job.taken.add(part)
        job.in_flight += 1
        self._work.append(partial(self._send if self.node.sending else self._pull, job, part))

    def _pull(self, job, part):
        # The one read that may come after the sender's end. It must never be confirmed.
        values = self.far.node.read(None, self._places(job, part, SRC_BLOCK, SRC_ROW))
        self._land(job, part, values)

    def _send(self, job, part):
        values = self.node.read(job.id, self._places(job, part, SRC_BLOCK, SRC_ROW))
        finish = partial(self._finish, job, part, values)
        if self.remote_writes:
            self._flights.append(finish)
            places = self._places(job, part, DST_BLOCK, DST_ROW)
            self._post(partial(self.far._written, job.id, job.epoch, part, places, values))
            return
        if not self.pulled:  # a cancelled sender completes its frame with zeros
            sent = [0] * len(values) if job.cancelled else values
            self._post(partial(self.far._queue_frame, job.epoch, part, sent))
        self._work.append(finish)

    def _post(self, packet):
        if not self.broken:
            self.far._packets.append(packet)

    def _written(self, id, epoch, part, places, values):
        self.node.write(id, places, values)
        self._queue_frame(epoch, part, values)

    def _queue_frame(self, *frame):
        self._arrivals.append(partial(self._claim, *frame))

    def _claim(self, epoch, part, values):
        if (job := self._jobs.get(epoch)) and not job.cancelled:
            assert part not in job.taken
            job.taken.add(part)
            job.in_flight += 1
            after = self._finish if self.remote_writes else self._land
            self._work.append(partial(after, job, part, values))
        if self.remote_writes:
            credit = partial(self.far._arrivals.append, lambda: self.far._flights.popleft()())
            self._work.append(partial(self._post, credit))

    def _land(self, job, part, values):
        self.node.write(job.id, self._places(job, part, DST_BLOCK, DST_ROW), values)
        self._work.append(partial(self._finish, job, part, values))

    def _finish(self, job, part, values):
        job.sums[part[0]] += zlib.crc32(repr(values).encode())
        job.nbytes += len(values)
        job.remaining -= 1
        job.in_flight -= 1
        revoked = job.slot and job.slot.generation != job.generation
        if job.in_flight or (job.remaining and not job.cancelled and not revoked):
            return
        del self._jobs[job.epoch]
        moved = not (job.cancelled or revoked)
        self._work.append(partial(self._job_ended, job, moved))

    def _job_ended(self, job, moved):
        sums = job.sums if self.checksum else []
        self.node.handshake.give("job_ended", self.native, job.epoch, moved, job.nbytes, sums)

    def _places(self, job, part, block, row):
        layer, segment = self.layout.layers[part[0]].number, job.segments[part[1]]
        heads = self.layout.overlaps[0].heads
        rows = range(segment[row], segment[row] + segment[ROWS])
        return [(segment[block], each, layer, head) for each in rows for head in heads]
