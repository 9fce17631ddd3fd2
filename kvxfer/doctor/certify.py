"""Proof, on real NICs and against a running decode, of what Soft-RoCE cannot show."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from kvxfer import CacheSpec, KVCache, Sender, TransferError
from kvxfer.api.view import endpoint_of
from kvxfer.daemon.ranks import pick_device
from kvxfer.doctor.findings import Finding
from kvxfer.doctor.nics import usable_ports
from kvxfer.doctor.writes import WRONG
from kvxfer.errors import FAILURES, SetupError
from kvxfer.settings import EndpointSettings
from kvxfer.transport.rdma.paths import Paths
from kvxfer.transport.rdma.ports import named_ports
from kvxfer.workload.messages import Abandon, CheckPoison
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.remote import RemoteDecode
from kvxfer.workload.synthetic import timed_send

_MOST_BYTES = 1 << 30
_DIRECT_BYTES = 64 << 10  # of a layer: in adjacent blocks, so much is written from pool to pool
_LONG_ENOUGH_SECONDS = 0.2
_VISIBILITY_ROUNDS, _VISIBILITY_SECONDS = 1000, 10
_CANCELS = 3
_LEAST_SHARE = 0.5


def certify(settings: EndpointSettings, to: str, device: str) -> Iterator[Finding]:
    """Send from a pool on `device`. Decode must own its blocks, as `kvxfer decode` does."""
    settings = replace(settings, transport="rdma", data_port=0, advertise=None)
    steps: dict[str, Callable[[_Trial], Iterator[Finding]]] = {
        "certify pairs": _pairs,
        "certify visible": _visibility,
        "certify fence": _fence,
        "certify speed": _speed,
    }
    for name, step in steps.items():
        try:
            with RemoteDecode(to, settings) as decode:
                yield from step(_Trial(name, settings, decode, device))
        except FAILURES as error:
            fix = "mend what failed above; use a `kvxfer decode` of this release, with no --socket"
            yield Finding(name, "fail", str(error), fix)


class _Trial:
    def __init__(
        self, name: str, settings: EndpointSettings, decode: RemoteDecode, device: str
    ) -> None:
        self.name, self.settings, self.decode, self._device = name, settings, decode, device
        self.spec = replace(decode.spec, tp_size=1, tp_rank=0, layers=None)
        blocks = min(decode.num_blocks, max(_MOST_BYTES // self.spec.block_bytes, 1))
        self.most_tokens = blocks * self.spec.block_size
        layer_bytes = self.spec.block_bytes // self.spec.num_layers
        self.few_tokens = min(blocks, -(-_DIRECT_BYTES // layer_bytes)) * self.spec.block_size

    def extremes(self) -> list[tuple[CacheSpec, str]]:
        """A shape and a pattern that are written from pool to pool, and two that are packed."""
        return [(self.spec, "contiguous"), (self.shapes()[-1], "scattered")]

    def shapes(self) -> list[CacheSpec]:
        """Decode's own, and others whose smaller blocks cut the fragments finer."""
        sizes = {max(self.spec.block_size // each, 1) for each in (1, 4, 16, 64)}
        return [replace(self.spec, block_size=size) for size in sorted(sizes, reverse=True)]

    @contextmanager
    def source(
        self, spec: CacheSpec, tokens: int, pattern: str = "scattered", nic: str = ""
    ) -> Iterator["_Source"]:
        settings = replace(self.settings, nics=nic) if nic else self.settings
        cache = KVCache.allocate(spec, -(-tokens // spec.block_size), pick_device(self._device))
        with Sender(cache, **settings.endpoint_options()) as sender:
            yield _Source(sender, self.decode, settings, pattern)


class _Source:
    def __init__(
        self, sender: Sender, decode: RemoteDecode, settings: EndpointSettings, pattern: str
    ) -> None:
        self.sender, self._decode, self._timeout = sender, decode, settings.timeout
        self._contents, self._pattern = Pattern(sender.cache), pattern
        self._order = np.random.default_rng(0).permutation if pattern == "scattered" else np.arange
        self._paths: dict[str, Paths] = {}
        for address in decode.addresses:
            if sender.connect(address, settings.connect_timeout)["transport"]:
                paths = endpoint_of(sender).channel_to(address).upkeep
                assert isinstance(paths, Paths)
                self._paths[address] = paths

    def prepare(self, tokens: int) -> tuple[str, np.ndarray]:
        """Fill blocks, and have decode expect them."""
        id, cache = f"certify-{secrets.token_hex(6)}", self.sender.cache
        table = self._order(cache.num_blocks)[: -(-tokens // cache.spec.block_size)]
        self._contents.fill(id, table, tokens)
        self._decode.reserve([id], tokens, self._pattern)
        return id, table

    def send(self, id: str, table: np.ndarray, tokens: int) -> tuple[int, float]:
        """Return the bytes and the seconds."""
        to = self._decode.addresses
        seconds, (sent,) = timed_send(self.sender, to, {id: table}, tokens, self._timeout)
        return sent.nbytes, seconds

    def growing(self, most_tokens: int) -> Iterator[tuple[int, float, str | None]]:
        """Send ever longer requests. Yield the bytes, the seconds and what arrived wrong."""
        tokens = self._decode.spec.block_size
        while True:
            nbytes, seconds = self.send(*self.prepare(tokens), tokens)
            yield nbytes, seconds, self._decode.check()
            if tokens < most_tokens and seconds < _LONG_ENOUGH_SECONDS:
                tokens = min(4 * tokens, most_tokens)

    def carried(self) -> Counter[str]:
        """The bytes on each pair of NICs, with a zero for one that has had none."""
        found = Counter[str]()
        for paths in self._paths.values():
            for names, counters in paths.carried():
                found[" to ".join(names)] += counters.nbytes
        return found

    def total(self, name: str) -> int:
        """Sum one of the workers' counters."""
        return sum(getattr(c, name) for each in self._paths.values() for _, c in each.carried())

    def nics(self) -> list[str]:
        return sorted({names[0] for paths in self._paths.values() for names, _ in paths.carried()})

    def why(self) -> str:
        return "; ".join(dict.fromkeys(paths.describe() for paths in self._paths.values()))


def _pairs(trial: _Trial) -> Iterator[Finding]:
    """With one NIC of ours, a channel has a pair for each of decode's that it reaches."""
    reached = False
    for port in usable_ports(trial.settings):
        name, total, wrong = f"certify {port.name}", Counter[str](), None
        try:
            for spec, pattern in trial.extremes():
                with trial.source(spec, trial.most_tokens, pattern, port.name) as source:
                    for count, (*_, found) in enumerate(source.growing(trial.most_tokens)):
                        if (wrong := wrong or found) or (
                            count > 2 and all(source.carried().values())
                        ):
                            break
                        if count == 100:
                            raise SetupError(f"a pair has carried nothing: {source.why()}")
                    total += source.carried()
                    why = source.why()
        except TransferError as error:
            if error.reason != "transport":
                raise
            yield Finding(name, "warn", str(error), "if it should reach decode, check its cable")
            continue
        reached = True
        figures = {f"bytes from {pair}": float(count) for pair, count in total.items()}
        detail = wrong or f"{total.total():,} exact bytes into {trial.decode.device}; {why}"
        yield Finding(name, "fail" if wrong else "ok", detail, WRONG, figures)
    if not reached:
        raise SetupError("none of this host's NICs reaches decode")


def _visibility(trial: _Trial) -> Iterator[Finding]:
    """Decode waits for each transfer, and at once compares its last layer where the pool is."""
    tokens, deadline = trial.few_tokens, time.monotonic() + _VISIBILITY_SECONDS
    rounds, wrong = 0, None
    with ExitStack() as stack, ThreadPoolExecutor(1) as waiter:
        sources = [
            stack.enter_context(trial.source(spec, tokens, pattern))
            for spec, pattern in trial.extremes()
        ]
        while not wrong and rounds < _VISIBILITY_ROUNDS and time.monotonic() < deadline:
            source, rounds = sources[rounds % 2], rounds + 1
            id, table = source.prepare(tokens)
            checked = waiter.submit(trial.decode.check)
            time.sleep(0.005)  # so that decode is waiting by the time that the last byte lands
            source.send(id, table, tokens)
            wrong = checked.result()
    detail = wrong or f"{rounds} transfers were whole on {trial.decode.device} as each was done"
    fix = "give decode --gpu-memory staged, and report this"
    yield Finding(trial.name, "fail" if wrong else "ok", detail, fix, {"transfers": rounds})


def _fence(trial: _Trial) -> Iterator[Finding]:
    """Decode cancels and reuses the blocks. Our NIC goes on writing, as we hear nothing of it."""
    for _ in range(_CANCELS):
        with trial.source(trial.spec, trial.few_tokens, "contiguous") as source:
            source.send(*source.prepare(trial.few_tokens), trial.few_tokens)
            wrong = trial.decode.check()
            if not (wrong or source.total("direct")):
                detail = f"nothing is shown, as no NIC writes decode's pool: {source.why()}"
                yield Finding(trial.name, "warn", detail, "use GPUDirect, and a decode of one rank")
                return
            if wrong := wrong or _write_late(trial, source):
                break
    detail = wrong or f"no write landed after any of {_CANCELS} cancels, with the sender stalled"
    fix = "do not use rdma with this NIC and driver, and report this"
    yield Finding(trial.name, "fail" if wrong else "ok", detail, fix)


def _write_late(trial: _Trial, source: _Source) -> str | None:
    """Return decode's complaint, if it has one."""
    decode, sender, timeout = trial.decode, source.sender, trial.settings.timeout
    ranks, layers = range(len(decode.addresses)), trial.spec.held_layers
    id, table = source.prepare(trial.few_tokens)
    transfer = sender.send(id, decode.addresses, table, trial.few_tokens, timeout=timeout)
    _until(lambda: sender.status()["transfers"][0]["state"] == "moving", timeout)
    with endpoint_of(sender).reactor, ThreadPoolExecutor(len(ranks)) as threads:  # only workers run
        for layer in layers[: len(layers) // 2]:
            transfer.ready(layer)
        list(threads.map(lambda rank: decode.call(Abandon(timeout), rank), ranks))
        writes = source.total("writes")
        for layer in layers[len(layers) // 2 :]:
            transfer.ready(layer)
        # A write that is refused ends in an error, and one that lands may end in nothing.
        _until(lambda: source.total("errors") > 0, 2)
        if source.total("writes") == writes:
            raise SetupError("the sender posted no write after the cancel, so nothing is shown")
        complaints = [decode.call(CheckPoison(timeout), rank) for rank in ranks]
    return next(filter(None, complaints), None)


def _speed(trial: _Trial) -> Iterator[Finding]:
    for spec in trial.shapes():
        with trial.source(spec, trial.most_tokens) as source:
            speeds, wrong, last = list[float](), None, 0
            for nbytes, seconds, found in source.growing(trial.most_tokens):
                speeds = [*speeds, nbytes / seconds] if nbytes == last else []
                wrong, last = found, nbytes
                if wrong or len(speeds) == 3:
                    break
            fragment = source.total("nbytes") / (source.total("direct") + source.total("packed"))
            rate = sum(port.bytes_per_second for port in named_ports(source.nics()))
        if wrong:
            yield Finding(trial.name, "fail", wrong, WRONG)
            continue
        speed = float(np.median(speeds))
        share = speed / rate if rate else 0.0
        yield Finding(
            trial.name,
            "warn" if share < _LEAST_SHARE else "ok",
            f"{speed / 1e9:.3g} GB/s with fragments of {fragment:,.0f} B, which is {share:.0%} of "
            f"the ports' {rate / 1e9:.3g} GB/s",
            "compare `ib_write_bw` on the same NICs; check the MTU, and that GPUDirect is in use",
            {
                "fragment_bytes": fragment,
                "request_bytes": last,
                "gb_per_s": speed / 1e9,
                "share": share,
            },
        )


def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
