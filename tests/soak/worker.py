"""One prefill or decode process of the soak. It does as its jobs say, and checks every byte."""

import gc
import heapq
import itertools
import logging
import os
import queue
import random
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import kvxfer
from kvxfer import Network, TransferError
from kvxfer.protocol.machine import Machine
from kvxfer.util import limits
from tests.soak.forks import misuse_in_a_child
from tests.soak.interrupts import Interrupts
from tests.soak.pool import MOST_BLOCKS, POISON, SPEC, Pool, content
from tests.soak.shared_files import SharedFiles

WINDOW = 8  # jobs at one worker
NUM_BLOCKS = WINDOW * MOST_BLOCKS
# An end remembers this many ids. The real bound would still be filling when the run ends.
REMEMBERED = 1024
WORKER_NAMES = ("kvxfer-worker\n", "kvxfer-sleeper\n")


class Setup(NamedTuple):
    sending: bool
    listen: str
    transport: str
    device: str
    private: bool
    checksum: bool
    files: SharedFiles
    peer_timeout: float
    fencing: bool


class Job(NamedTuple):
    """One side of a transfer. Times are seconds from its start."""

    id: str
    peer: str | None
    tokens: int
    skip: int
    has_payload: bool
    timeout: float
    ready_at: list[float]
    cancel_at: float | None


def fail_without_fencing(machine, id, error, origin=None):
    """The control: a failed transfer gives its blocks back at once, and stops nothing."""
    if (admission := machine.live.get(id)) and not admission.error:
        admission.error = error
        machine._on_end(id, admission.state, admission)


def wait_briefly(transfer):
    with suppress(TimeoutError, TransferError), transfer:
        transfer.wait(1e-4)


class Worker:
    def __init__(self, pipe, setup):
        self._pipe, self._sending = pipe, setup.sending
        self._pool = Pool(NUM_BLOCKS, setup.device, setup.private)
        self._end = (kvxfer.Sender if setup.sending else kvxfer.Receiver)(
            self._pool.cache,
            listen=setup.listen,
            transport=setup.transport,
            secret_file=setup.files.secret_file,
            checksum=setup.checksum,
            network=Network(peer_timeout=setup.peer_timeout, tcp_streams=2),
        )
        self._inbox = queue.SimpleQueue()
        self._timers, self._order = [], itertools.count()
        self._live = {}
        self._interrupts = Interrupts()

    def run(self):
        threading.Thread(target=self._listen, daemon=True).start()
        self._pipe.send(("up", self._end.address))
        with self._end:
            while True:
                while self._timers and self._timers[0][0] <= time.monotonic():
                    _, _, action, args = heapq.heappop(self._timers)
                    action(*args)
                wait = max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None
                try:
                    name, *args = self._inbox.get(timeout=wait)
                except queue.Empty:
                    continue
                if name == "close":
                    return self._insist(self._end.close)
                getattr(self, name)(*args)

    def start(self, job):
        blocks = self._pool.take(-(-job.tokens // SPEC.block_size))
        if not (self._pool.read(blocks) == POISON).all():
            self._pipe.send(("wrong", f"free blocks were written, before {job.id} took them"))
            self._pool.give_back(blocks)
            blocks = self._pool.take(len(blocks))
        if self._sending:
            self._pool.write(blocks, content(job.id, len(blocks)))
            begin = partial(self._end.send, job.id, job.peer, has_payload=job.has_payload)
        else:
            begin = partial(self._end.expect, job.id, skip_tokens=job.skip, source=job.peer)
        try:
            transfer = self._interrupts.call(begin, blocks, job.tokens, timeout=job.timeout)
        except KeyboardInterrupt:  # it has left no transfer, so the blocks are ours
            self._pool.give_back(blocks)
            self._pipe.send(("interrupted", begin.func.__name__))
            self._pipe.send(("ended", job.id, "interrupted", ""))
            return
        if self._sending:
            for layer, seconds in enumerate(job.ready_at):
                self._after(seconds, self._ready, transfer, layer)
            if job.has_payload:
                self._after(max(job.ready_at), transfer.set_payload, job.id.encode())
        if job.cancel_at is not None:
            self._after(job.cancel_at, self.cancel, job.id)
        self._live[job.id] = job, blocks, transfer
        transfer.add_done_callback(lambda _: self._inbox.put(("collect",)))

    def cancel(self, transfer_id):
        if transfer_id not in self._live:
            return
        transfer = self._live[transfer_id][2]
        if random.random() < 0.5:
            self._insist(transfer.cancel)
            return
        self._insist(wait_briefly, transfer)
        if not transfer.done:
            self._pipe.send(("wrong", f"`with` left {transfer_id} in flight"))

    def fork(self, linger, patience):
        def close():
            self._end.close()
            self._pipe.close()  # by which the supervisor learns of our death

        if what := misuse_in_a_child(self._calls(), close, linger, patience):
            self._pipe.send(("problem", f"in a forked child: {what}"))

    def find(self, address, patience):
        """Dial a peer whose name still leads to its old address."""

        def dial():
            deadline = time.monotonic() + patience
            while (left := deadline - time.monotonic()) > 0:
                with suppress(TransferError, TimeoutError):  # as when it dies again
                    return self._end.connect(address, timeout=left)
            self._inbox.put(("not_found", address))

        threading.Thread(target=dial, daemon=True).start()

    def not_found(self, address):
        self._pipe.send(("problem", f"{address} was not found after it moved"))

    def collect(self):
        for transfer in self._end.finished():
            job, blocks, _ = self._live.pop(transfer.id)
            if not (self._sending or transfer.error or self._arrived(job, blocks, transfer)):
                self._pipe.send(("wrong", f"{job.id} succeeded with wrong bytes"))
            self._pool.give_back(blocks)
            error = transfer.error
            self._pipe.send(("ended", job.id, error.reason if error else "ok", str(error)))

    def connect(self, addresses):
        for address in addresses:
            self._end.connect(address, timeout=120)
        self._pipe.send(("answer", None))

    def open_channels(self):
        """Also to the receivers that dialed, so that two censuses count the same channels."""
        with self._end._endpoint._driver as machine:
            for peer in machine.peers.values():
                if not peer.current:
                    peer.propose_channel()
        self._pipe.send(("answer", None))

    def census(self):
        """With no job in flight: what this process holds."""
        gc.collect()
        if not (self._pool.read(self._pool.free) == POISON).all():
            self._pipe.send(("wrong", "free blocks were written"))
        if not self._sending:  # raises if a block is still reserved
            every_block = range(NUM_BLOCKS), NUM_BLOCKS * SPEC.block_size
            self._end.expect(f"census-{next(self._order)}", *every_block).cancel()
            self._end.finished()
        lines = Path("/proc/self/status").read_text().splitlines()
        status = dict(line.split()[:2] for line in lines if line.endswith("kB"))
        names = [task / "comm" for task in Path("/proc/self/task").iterdir()]
        counts = {
            "blocks": NUM_BLOCKS - len(self._pool.free),
            "transfers": len(self._end.status()["transfers"]),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "mappings": Path("/proc/self/maps").read_text().count("memfd:kvxfer"),
            "workers": sum(_text(name) in WORKER_NAMES for name in names),
            "memory_kib": int(status.get("RssAnon:") or status["VmRSS:"]),
        }
        self._pipe.send(("answer", counts))

    def _calls(self):
        """What a forked child tries. As a generator, this sees the transfers as the child does."""
        yield from (self._end.status, self._end.finished)
        if self._sending:
            yield partial(self._end.send, "forked", None, [0], 1)
        else:
            yield partial(self._end.expect, "forked", [0], 1)
        for _, _, transfer in self._live.values():
            if "in flight" in repr(transfer):
                yield from (transfer.cancel, partial(transfer.wait, 0))
                if self._sending:
                    yield partial(transfer.ready, SPEC.num_layers - 1)

    def _insist(self, function, *args):
        """Call until no Ctrl-C interrupts it."""
        while True:
            try:
                return self._interrupts.call(function, *args)
            except KeyboardInterrupt:
                self._pipe.send(("interrupted", function.__name__))

    def _ready(self, transfer, layer):
        try:
            self._interrupts.call(transfer.ready, layer)
        except KeyboardInterrupt:
            self._pipe.send(("interrupted", "ready"))
            with suppress(ValueError):  # it had happened
                transfer.ready(layer)

    def _arrived(self, job, blocks, transfer):
        expected = content(job.id, len(blocks)).copy()
        expected[:, : job.skip] = expected[:, job.tokens :] = POISON
        payload = job.id.encode() if job.has_payload else None
        return transfer.payload == payload and (self._pool.read(blocks) == expected).all()

    def _after(self, seconds, action, *args):
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action, args))

    def _listen(self):
        try:
            while True:
                self._inbox.put(self._pipe.recv())
        except (EOFError, OSError):
            self._inbox.put(("close",))


def _text(path):
    try:
        return path.read_text()
    except OSError:  # the thread has ended
        return ""


def main(pipe, setup):
    logging.basicConfig(level=logging.ERROR)
    setup.files.become_the_resolver()
    limits.REMEMBERED = REMEMBERED
    if not setup.fencing:
        Machine.fail = fail_without_fencing
    Worker(pipe, setup).run()
