"""The synthetic workload, as prefill runs it."""

import math
import time
from collections.abc import Mapping, Sequence

from kvxfer import CacheSpec, Sender, Transfer
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.node import Node
from kvxfer.daemon.trace import Trace
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.remote import RemoteDecode
from kvxfer.workload.results import Report
from kvxfer.workload.settings import PrefillRunSettings


def timed_send(
    sender: Sender,
    to: str | Sequence[str],
    tables: Mapping[str, Table],
    num_tokens: int,
    timeout: float = 30,
    trace: Trace | None = None,
) -> tuple[float, list[Transfer]]:
    """Send requests, by id, making each layer ready for all of them at once.

    Return the time from the first `send` to the last acknowledgement, and the transfers.
    """
    layers, ready_at = sender.cache.spec.held_layers, []
    start = time.perf_counter()
    transfers = [
        sender.send(id, to=to, blocks=table, num_tokens=num_tokens, timeout=timeout)
        for id, table in tables.items()
    ]
    for layer in layers:
        if trace:
            ready_at.append(time.monotonic())
        sender.ready(layer, transfers)
    for transfer in transfers:
        transfer.wait()
    seconds = time.perf_counter() - start
    if trace:
        for id in tables:
            for layer, moment in zip(layers, ready_at, strict=True):
                trace.add("compute", id, layer, moment, moment)
    return seconds, transfers


class SyntheticWorkload:
    """Each iteration has fresh tables and fresh data, and decode checks every byte."""

    def __init__(
        self, node: Node, settings: PrefillRunSettings, decode: RemoteDecode, spec: CacheSpec
    ) -> None:
        self._node, self._settings, self._decode = node, settings, decode
        self.warmups, self.iterations = settings.warmup_iters, settings.benchmark_iters
        blocks = settings.request_blocks
        self._num_tokens = blocks * spec.block_size
        theirs = math.ceil(self._num_tokens / decode.spec.block_size)
        if theirs > decode.num_blocks:
            raise ValueError(
                f"decode's pool of {decode.num_blocks} blocks is too small for one request of"
                f" {theirs}: raise its --max-block-num"
            )
        node.allocate(spec, 2 * settings.num_queries * blocks, blocks)
        self._pattern = Pattern(node.cache)
        # Pools that cannot hold an iteration take it in several rounds.
        fits = min(node.cache.num_blocks // blocks, decode.num_blocks // theirs)
        self._at_once: int = min(decode.gather(node.rank, fits))

    def iterate(self, sender: Sender, name: str, timed: bool) -> tuple[int, float, str | None]:
        """Return the bytes of all ranks, the slowest rank's seconds, and what arrived wrong."""
        ids = [f"{name}-{query}" for query in range(self._settings.num_queries)]
        nbytes, seconds, wrong = 0, 0.0, None
        for first in range(0, len(ids), self._at_once):
            moved, took, problem = self._round(sender, ids[first : first + self._at_once], timed)
            nbytes, seconds, wrong = nbytes + moved, seconds + took, wrong or problem
        return nbytes, seconds, wrong

    def report(self) -> Report:
        settings = self._settings
        workload = {
            "blocks_per_transfer": settings.request_blocks,
            "num_queries": settings.num_queries,
            "pattern": settings.pattern,
            "warmup_iters": settings.warmup_iters,
        }
        return {"workload": workload}

    def _round(self, sender: Sender, ids: list[str], timed: bool) -> tuple[int, float, str | None]:
        node, decode, settings = self._node, self._decode, self._settings
        counts = [settings.request_blocks] * len(ids)
        blocks = node.allocator.reserve(counts, settings.pattern).result()
        tables = dict(zip(ids, blocks, strict=True))
        for id, table in tables.items():
            self._pattern.fill(id, table, self._num_tokens)
        if node.rank.number == 0:
            decode.reserve(ids, self._num_tokens, settings.pattern)
        decode.gather(node.rank, None)  # start together

        seconds, transfers = timed_send(
            sender, decode.addresses, tables, self._num_tokens, settings.timeout, node.trace
        )

        ranks = decode.gather(node.rank, [sum(t.nbytes for t in transfers), seconds])
        nbytes, seconds = sum(rank[0] for rank in ranks), max(rank[1] for rank in ranks)
        for table in blocks:
            node.allocator.free(table)
        wrong = decode.check(seconds if timed else None) if node.rank.number == 0 else None
        return nbytes, seconds, wrong
