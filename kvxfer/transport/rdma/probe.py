"""Finding, by a real write on each, the pairs of NICs that reach each other."""

import ctypes
import secrets
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from typing import Any

from kvxfer.errors import SetupError, printable
from kvxfer.native import _core
from kvxfer.transport.base import Exchange, Unusable
from kvxfer.transport.rdma.nic import PROBE_SECONDS, Nic, QueueAddress
from kvxfer.transport.rdma.nic_info import NicInfo, Pair, choose_pairs, span_from_wire, span_to_wire
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks

_NONCE_BYTES = 16


class Candidate:
    """Our side of one pair of NICs."""

    def __init__(self, pair: Pair, nic: Nic, ours: NicInfo, theirs: NicInfo, sending: bool) -> None:
        self.pair, self.nic, self._sending = pair, nic, sending
        self.ours, self.theirs = ours, theirs
        self.error = ""
        self.memory = ExitStack()
        """Registrations that are undone once the queue pair is gone."""
        self.queue: _core.QueuePair
        self._queue_resources = ExitStack()
        self._psn = secrets.randbits(24)  # so that a late packet of an old pair fits no new one
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._buffer: _core.Span
        self._peer_buffer: _core.Span
        self._peer: QueueAddress

    def __str__(self) -> str:
        names = (self.ours.name, self.theirs.name)
        return " to ".join(names if self._sending else reversed(names))

    def create(self) -> None:
        self.queue = self.nic.create_queue_pair(self._queue_resources)
        buffer = _core.Buffer(None, _NONCE_BYTES)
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
        with self.memory:
            self._queue_resources.close()


async def probe(
    exchange: Exchange,
    undo: ExitStack,
    ours: Sequence[tuple[Nic, NicInfo]],
    theirs: Sequence[NicInfo],
    sending: bool,
) -> list[Candidate]:
    """Return the pairs to use, connected, in the same order as at the peer; or raise Unusable."""
    counts = (len(ours), len(theirs)) if sending else (len(theirs), len(ours))
    candidates = []
    for i, j in product(*map(range, counts)):
        mine, other = (i, j) if sending else (j, i)
        candidates.append(Candidate((i, j), *ours[mine], theirs[other], sending))
        undo.callback(candidates[-1].close)

    await _each(candidates, Candidate.create, at_once=False)
    answer = await exchange({"pairs": [each.introduction() for each in candidates]})
    for each, introduction in zip(candidates, answer["pairs"], strict=True):
        each.meet(introduction)
    for step in (Candidate.connect, Candidate.write, Candidate.verify):
        await _each(candidates, step, at_once=True)
        answer = await exchange({"errors": [each.error for each in candidates]})
        for each, error in zip(candidates, answer["errors"], strict=True):
            each.hear(error)

    pairs = choose_pairs([each.pair for each in candidates if not each.error])
    if not pairs:
        tried = "; ".join(f"{each}: {each.error}" for each in candidates)
        raise Unusable(f"no pair of NICs works (see nics, gid_index and mtu). Tried {tried}")
    await off_thread(lambda: _close_others(candidates, pairs))
    return [each for each in candidates if each.pair in pairs]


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


def _close_others(candidates: Sequence[Candidate], keep: Collection[Pair]) -> None:
    for each in candidates:
        if each.pair not in keep:
            each.close()
