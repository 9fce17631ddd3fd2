"""What both daemons have: a pool, its allocator, an endpoint, the metrics port and signals."""

import gc
import logging
import re
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, TypeVar

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from kvxfer import CacheSpec, KVCache, Receiver, Sender, Transfer
from kvxfer.control import auth
from kvxfer.control.address import parse_address
from kvxfer.daemon.allocator import BlockAllocator
from kvxfer.daemon.ranks import Rank, pick_device
from kvxfer.daemon.settings import DecodeSettings, PrefillSettings
from kvxfer.daemon.trace import Trace, write_trace
from kvxfer.daemon.web import WebServer

log = logging.getLogger(__name__)
E = TypeVar("E", Receiver, Sender)


class Node(ExitStack):
    """One rank of a daemon. Enter it on the main thread, then `allocate`, then open its endpoint.

    SIGTERM or SIGINT sets `stop`, which asks the daemon to drain; a second one interrupts it.
    SIGHUP reads the secret file again.
    """

    cache: KVCache
    allocator: BlockAllocator

    def __init__(
        self, settings: DecodeSettings | PrefillSettings, rank: Rank | None = None
    ) -> None:
        super().__init__()
        self.settings = settings
        self.role = "decode" if isinstance(settings, DecodeSettings) else "prefill"
        self.rank = rank or Rank.from_environment(settings.tp)
        self.name = f"{self.role}.{self.rank.number}" if self.rank.size > 1 else self.role
        self.stop = threading.Event()
        self.registry = CollectorRegistry()
        self.trace = Trace(self.name) if settings.trace else None
        self.endpoint: Receiver | Sender | None = None
        self.more_status: Callable[[], dict[str, Any]] = dict
        if settings.pool_size and settings.max_block_num:
            raise ValueError("give --pool-size or --max-block-num, not both")
        self._pool_bytes = parse_size(settings.pool_size) if settings.pool_size else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, _on_hangup))
            if self.settings.metrics:
                web = WebServer(
                    self.rank.address(self.settings.metrics), self.registry, self.status
                )
                stack.callback(web.close)
                log.info("metrics on http://%s/metrics", web.address)
            self.device = pick_device(
                self.settings.device, self.settings.transport, self.rank.local
            )
            self.push(stack.pop_all())
        return self

    def spec(self, base: CacheSpec) -> CacheSpec:
        """Return `base` with the geometry that was given, as this rank holds it."""
        rank, given = self.rank, self.settings.geometry()
        return replace(base, tp_size=rank.size, tp_rank=rank.number, layers=None, **given)

    def allocate(self, spec: CacheSpec, default_blocks: int, request_blocks: int = 1) -> None:
        """Make `cache` and `allocator`, refusing a pool too small for one request."""
        blocks = self.settings.max_block_num or default_blocks
        if self._pool_bytes is not None:
            blocks = self._pool_bytes // spec.block_bytes
        if blocks < request_blocks:
            size = self.settings.pool_size
            raise ValueError(
                f"{self.role}'s pool of {blocks} blocks is too small for one request of"
                f" {request_blocks}: raise {f'--pool-size {size}' if size else '--max-block-num'}"
            )
        self.cache = KVCache.allocate(spec, blocks, device=self.device)
        self.allocator = allocator = BlockAllocator(blocks)
        for name, meaning, read in (
            ("pool_blocks", "Blocks in the pool.", lambda: allocator.num_blocks),
            ("free_blocks", "Blocks that no request holds.", lambda: allocator.free_blocks),
            ("waiting_requests", "Requests that wait for blocks.", lambda: allocator.waiting),
        ):
            Gauge(f"kvxfer_{name}", meaning, registry=self.registry).set_function(read)
        ProcessCollector(registry=self.registry)

    def open_receiver(self, listen: str, **options: Any) -> Receiver:
        """Listen on this rank's port, given that of its host's first rank."""
        port, data_port = parse_address(listen)[1], self.settings.data_port
        if port and data_port and abs(port - data_port) < self.rank.size:
            raise ValueError(
                f"--data-port {data_port} and --listen {listen} must be {self.rank.size} or more"
                " apart, as each rank adds its number to both"
            )
        options |= self._options()
        if isinstance(self.settings, DecodeSettings):
            options["copy_at_end"] = self.settings.copy_at_end
        return self._started(Receiver(self.cache, self.rank.address(listen), **options))

    def open_sender(self, listen: str | None = None) -> Sender:
        listen = listen and self.rank.address(listen)
        return self._started(Sender(self.cache, listen=listen, **self._options()))

    def collect(self) -> list[Transfer]:
        """Return the transfers that have ended since the last call, and trace them."""
        finished = list(self.endpoint.finished()) if self.endpoint else []
        if self.trace:
            for transfer in finished:
                for span in transfer.spans:
                    self.trace.add("transfer", transfer.id, *span)
        return finished

    def save_trace(self) -> None:
        """Write `--trace` when the node closes. Each of several ranks gets a file of its own."""
        if (path := self.settings.trace) and (trace := self.trace):
            if self.rank.size > 1:
                path = path.with_suffix(f".{self.rank.number}{path.suffix}")
            write_trace(path, ())  # a bad path should fail now
            self.callback(lambda: write_trace(path, trace.spans))

    def status(self) -> dict[str, Any] | None:
        """The endpoint's status and the pool's, or None while starting."""
        if self.endpoint is None:
            return None
        pool = {
            "device": self.cache.device,
            "bytes": self.cache.nbytes,
            "blocks": self.allocator.num_blocks,
            "free_blocks": self.allocator.free_blocks,
            "waiting": self.allocator.waiting,
        }
        status = self.endpoint.status()
        draining = status["draining"] or self.stop.is_set()
        return status | {"role": self.role, "draining": draining, "pool": pool} | self.more_status()

    def _options(self) -> dict[str, Any]:
        options = self.settings.endpoint_options()
        network = options["network"]
        advertise = network.advertise
        if advertise and re.fullmatch(r"(\[.*\]|[^:]*):\d+", advertise):
            advertise = self.rank.address(advertise)
        network = replace(network, data_port=self.rank.port(network.data_port), advertise=advertise)
        return options | {"network": network, "registry": self.registry, "trace": bool(self.trace)}

    def _started(self, endpoint: E) -> E:
        self.callback(endpoint.close)
        self.endpoint = endpoint
        gc.freeze()  # or a full collection walks all of torch in the middle of a transfer
        return endpoint

    def _on_signal(self, number: int, _: object) -> None:
        if self.stop.is_set():
            raise KeyboardInterrupt
        if self.endpoint is None:
            raise SystemExit(0 if self.role == "decode" else 128 + number)
        # The interrupted thread may hold the event's lock.
        threading.Thread(target=self.stop.set).start()


def _on_hangup(*_: object) -> None:
    # The interrupted thread may hold the file's lock, or the log's.
    threading.Thread(target=_reload, name="kvxfer-reload", daemon=True).start()


def _reload() -> None:
    log.info("got SIGHUP, which reloads only a secret file")
    auth.reread_files()


def parse_size(text: str) -> int:
    """Read a size such as `20GiB`, `1.5 GB` or `4096`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError(f"--pool-size must be a size such as 20GiB or 500MB, not {text!r}")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
