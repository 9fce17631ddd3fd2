"""kvxfer's endpoints in a benchmark, driven through the public API."""

import gc
import itertools
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry

from kvxfer import CacheSpec, KVCache, Offer, Receiver, Sender, Transfer
from kvxfer.bench.transfer.engine import Engine
from kvxfer.bench.transfer.side import Place, Side, timed
from kvxfer.control.address import format_address, parse_address
from kvxfer.workload.pattern import drop_noise
from kvxfer.workload.synthetic import timed_send


class Own(Side):
    def __init__(self, place: Place, checksum: bool = False) -> None:
        super().__init__(place)
        self._options = place.settings.endpoint_options()
        self._options["checksum"] |= checksum
        self._timeout = place.settings.timeout
        self._attempts = itertools.count()  # both sides count alike, to name each attempt
        self.endpoint: Any = None
        self._expected: list[Transfer] = []
        self._idle: list[Transfer] = []
        self._one_by_one = False
        self.sent_bytes = 0

    def allocate(self, spec: CacheSpec, num_blocks: int) -> KVCache:
        self.close()
        return KVCache.allocate(spec, num_blocks, self.device)

    def start(self, **options: Any) -> Any:
        options |= self._options | {"registry": CollectorRegistry()}
        if self.place.sending:
            self.endpoint = Sender(self.cache, **options)
            return None
        self.endpoint = Receiver(self.cache, format_address(self.place.bind, 0), **options)
        return format_address(self.place.host, parse_address(self.endpoint.address)[1])

    def connect(self, destination: str) -> dict[str, Any]:
        self._to = destination
        peer = self.endpoint.connect(destination, self.place.settings.connect_timeout)
        about = {"via": peer["transport"], "why": peer["why"], "device": self.device}
        return about | {"modes": ["streamed"]}

    def aim(self, tables: list[bytes], mode: str) -> None:
        self._one_by_one = mode == "one by one"

    def expect(self) -> None:
        self._settle()
        self._expected = [
            self.endpoint.expect(id, table, self.num_tokens, timeout=self._timeout)
            for id, table in self._attempt().items()
        ]

    def send(self) -> list[float]:
        tables = self._attempt()
        batches = [dict([each]) for each in tables.items()] if self._one_by_one else [tables]
        spent, self.sent_bytes = [], 0
        for batch in batches:
            took, sent = timed_send(
                self.endpoint, self._to, batch, self.num_tokens, timeout=self._timeout
            )
            spent.append(took)
            self.sent_bytes += sum(transfer.nbytes for transfer in sent)
        return spent

    def check(self) -> str | None:
        self._settle()
        return super().check()

    def begin_idle(self, count: int) -> None:
        """Send or expect a transfer for each of the pool's last blocks, with no layer ready."""
        self._settle()
        self.set_aside = count
        blocks, tokens = self._idle_blocks(), self.cache.spec.block_size
        if self.place.sending:
            self.pattern.fill("idle", blocks, count * tokens)
            begin = partial(self.endpoint.send, to=self._to)
        else:
            self.pattern.poison(blocks)
            begin = self.endpoint.expect
        self._idle = [
            begin(f"idle-{block}", blocks=[block], num_tokens=tokens, timeout=self._timeout)
            for block in blocks
        ]

    def end_idle(self) -> str | None:
        """Let the idle transfers move. At the destination, say what is wrong, if anything."""
        if self.place.sending:
            for layer in self.cache.spec.held_layers:
                self.endpoint.ready(layer, self._idle)
        for transfer in self._idle:
            transfer.wait()
        blocks, self.set_aside = self._idle_blocks(), 0
        return self.pattern.check("idle", blocks, len(blocks) * self.cache.spec.block_size)

    def nic_bytes(self) -> dict[str, int]:
        return dict(self.endpoint.status()["peers"][0]["nics"])

    def ready_seconds(self, busy: bool) -> list[float]:
        """Send, and return what each call of `ready` cost, behind a long kernel if `busy`."""
        transfers = self.begin()
        if busy:
            Engine(self.device, "kernel", 0.02).layer()
        spent = [
            timed(self.endpoint.ready, layer, transfers) for layer in self.cache.spec.held_layers
        ]
        for transfer in transfers:
            transfer.wait()
        return spent

    def footprint(self, seconds: float) -> list[float]:
        """Return the MiB of private memory, which pools are not, and the CPU share while idle."""
        drop_noise()
        gc.collect()
        private = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
        before = time.process_time()
        time.sleep(seconds)
        return [int(private) / 1024, (time.process_time() - before) / seconds]

    def build_engine(self, work: str, layer_seconds: float) -> None:
        self._engine = Engine(self.device, work, layer_seconds)

    def prefill(self, sending: bool) -> list[float]:
        """Run the engine's loop. Return its seconds, and those from its end to the last ack."""
        start = time.perf_counter()
        transfers = self.begin() if sending else []
        for layer in self.cache.spec.held_layers:
            self._engine.layer()
            if sending:
                self.endpoint.ready(layer, transfers)
        self._engine.finish()
        computed = time.perf_counter()
        for transfer in transfers:
            transfer.wait()
        return [computed - start, time.perf_counter() - computed]

    def close(self) -> None:
        if self.endpoint:
            self.endpoint.close()

    def _attempt(self) -> dict[str, Any]:
        self.endpoint.finished()
        gc.freeze()  # as the daemons do, or a full collection walks all of torch
        number = next(self._attempts)
        return {f"{id}-{number}": table for id, table in self.tables.items()}

    def begin(self) -> list[Transfer]:
        return [
            self.endpoint.send(id, self._to, table, self.num_tokens, timeout=self._timeout)
            for id, table in self._attempt().items()
        ]

    def _idle_blocks(self) -> range:
        return range(self.cache.num_blocks - self.set_aside, self.cache.num_blocks)

    def _settle(self) -> None:
        for transfer in self._expected:
            transfer.wait()


class Crowd(Own):
    """Many sources, each repeating a one-block request, and a destination that takes all offers."""

    def start(self, **options: Any) -> Any:
        if self.place.sending:
            return super().start()
        self.pattern.poison(np.arange(self.cache.num_blocks))
        self._free = deque(range(self.cache.num_blocks))
        self._holds: dict[int, str] = {}
        self._received = 0
        return super().start(on_offer=self._take)

    def flood(self, seconds: float, depth: int) -> None:
        """Keep `depth` requests in flight."""
        ((name, table),) = self.tables.items()
        flying: deque[Transfer] = deque()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if len(flying) == depth:
                flying.popleft().wait()
                self.endpoint.finished()
            id = f"{name}-{next(self._attempts)}"
            flying.append(
                self.endpoint.send(id, self._to, table, self.num_tokens, timeout=self._timeout)
            )
            flying[-1].ready(0)
        for transfer in flying:
            transfer.wait()

    def count(self, after: float, seconds: float) -> float:
        """Return the requests a second that arrive in a window which opens `after` seconds."""
        gc.freeze()
        time.sleep(after)
        before, start = self._received, time.perf_counter()
        while time.perf_counter() - start < seconds:
            time.sleep(0.02)
            self.endpoint.finished()
        return (self._received - before) / (time.perf_counter() - start)

    def check(self) -> str | None:
        """Check the last request that each block received."""
        self.endpoint.drain(self._timeout)
        tokens, holds = self.cache.spec.block_size, list(self._holds.items())
        found = (self.pattern.check(id.rpartition("-")[0], [block], tokens) for block, id in holds)
        return next(filter(None, found), None) if holds else "nothing arrived"

    def _take(self, offer: Offer) -> None:
        block = self._free.popleft()

        def done(transfer: Transfer) -> None:
            self._holds[block] = transfer.id
            self._received += not transfer.error
            self._free.append(block)

        transfer = self.endpoint.expect(offer.id, [block], offer.num_tokens, timeout=self._timeout)
        transfer.add_done_callback(done)
