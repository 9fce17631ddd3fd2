"""Connecting queue pairs, and finding by a real write on each those that reach the peer."""

import ctypes
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from kvxfer.errors import SetupError, printable
from kvxfer.native import _core
from kvxfer.transport.base import Exchange
from kvxfer.transport.rdma.nic import PROBE_SECONDS, QueueAddress
from kvxfer.transport.rdma.nic_info import NicInfo, span_from_wire, span_to_wire
from kvxfer.transport.rdma.nics import Offered
from kvxfer.transport.rdma.pairing import Pair
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks

_NONCE_BYTES, _LARGEST_MTU = 16, 4096


class Candidate:
    """Our side of one queue pair.

    With `full_packets`, its probe also finds a switch whose MTU is too small. The first release
    has no room for such a probe.
    """

    def __init__(
        self, pair: Pair, offered: Offered, theirs: NicInfo, *, sending: bool, full_packets: bool
    ) -> None:
        self.pair, self._sending = pair, sending
        self._probe_bytes = _LARGEST_MTU if full_packets else _NONCE_BYTES
        self.nic, self.ours, self.registration = offered
        self.theirs = theirs
        self.sides = (self.ours, theirs) if sending else (theirs, self.ours)
        self.names = self.sides[0].name, self.sides[1].name
        self.has_ring = self.closed = False
        self.error = ""
        self.memory = ExitStack()
        """What is undone once the queue pair is gone."""
        self.queue: _core.QueuePair
        self._queue_resources = ExitStack()
        self._psn = secrets.randbits(24)  # so that a late packet of an old pair fits no new one
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._buffer: _core.Span
        self._peer_buffer: _core.Span
        self._peer: QueueAddress

    def __str__(self) -> str:
        return " to ".join(self.names)

    def create(self) -> None:
        self.queue = self.nic.create_queue_pair(self._queue_resources)
        buffer = _core.Buffer(None, self._probe_bytes)
        self._buffer = self.nic.register_buffer(self.memory, buffer, writable=not self._sending)

    def introduction(self) -> dict[str, Any]:
        if self.error:
            return {"error": self.error}
        target = (
            {} if self._sending else {"buffer": span_to_wire(self._buffer), "nonce": self._nonce}
        )
        return {"number": self.queue.number, "psn": self._psn, **target}

    def meet(self, theirs: dict[str, Any]) -> None:
        self.hear(theirs.get("error"))
        if self.error:
            return
        number, psn = (
            checks.integer(key, theirs[key], 0, 2**24 - 1) for key in QueueAddress._fields
        )
        self._peer = QueueAddress(number, psn)
        if self._sending:
            self._peer_buffer = span_from_wire(theirs["buffer"])
            nonce = theirs["nonce"]
            if not isinstance(nonce, bytes) or len(nonce) != _NONCE_BYTES:
                raise ValueError("a probe's nonce has the wrong length")
            ctypes.memmove(self._buffer.address, nonce, _NONCE_BYTES)

    def hear(self, peer_error: object) -> None:
        if peer_error and not self.error:
            self.error = printable(peer_error, 200)

    def connect(self) -> None:
        infos = (self.ours, self.theirs)
        self.nic.connect(self.queue, self._psn, infos, self._peer, writable=not self._sending)

    def write(self) -> None:
        if self._sending and not self.queue.probe(self._buffer, self._peer_buffer, PROBE_SECONDS):
            raise SetupError("the test write did not complete")

    def verify(self) -> None:
        if self._sending:
            return
        arrived = self.queue.await_probe(PROBE_SECONDS)
        if not arrived or ctypes.string_at(self._buffer.address, _NONCE_BYTES) != self._nonce:
            raise SetupError("the test write did not arrive")

    def close(self) -> None:
        """Returns only once the NIC can neither read nor write for the queue pair."""
        with self.memory:
            self._queue_resources.close()
        self.closed = True


async def probe(exchange: Exchange, candidates: Sequence[Candidate]) -> None:
    """Connect each, or give it an `error`. The peer's then has one too."""
    await _each(candidates, Candidate.create, at_once=False)
    answer = await exchange({"pairs": [each.introduction() for each in candidates]})
    for each, introduction in zip(candidates, answer["pairs"], strict=True):
        each.meet(introduction)
    for step in (Candidate.connect, Candidate.write, Candidate.verify):
        await _each(candidates, step, at_once=True)
        answer = await exchange({"errors": [each.error for each in candidates]})
        for each, error in zip(candidates, answer["errors"], strict=True):
            each.hear(error)


async def _each(
    candidates: Sequence[Candidate], step: Callable[[Candidate], None], *, at_once: bool
) -> None:
    """Take a step on each pair that has not failed: `at_once` where dead ones make it wait."""

    def attempt(candidate: Candidate) -> None:
        try:
            if not candidate.error:
                step(candidate)
        except RuntimeError as error:
            candidate.error = str(error)

    def run() -> None:
        with ThreadPoolExecutor(len(candidates) if at_once else 1, "kvxfer-probe") as threads:
            list(threads.map(attempt, candidates))

    await off_thread(run)
