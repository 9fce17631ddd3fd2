"""The reference workload through `rdma_comm`: one blocking `write_cache` a request and layer.

The pools are ordinary memory, as an engine's are. Every iteration has fresh block tables and a
poisoned destination, which decode checks outside the timed part.
"""

import argparse
import os
import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kvxfer import CacheSpec, KVCache, SetupError
from kvxfer.bench import flags
from kvxfer.bench.transfer.experiments import reference_workload
from kvxfer.bench.transfer.pair import Pair, Row, microseconds
from kvxfer.bench.transfer.side import Place, Side, plain_memory, timed
from kvxfer.cache.spec import PARTS, spec_to_dict
from kvxfer.control.address import parse_address
from kvxfer.endpoint.interface import Endpoint
from kvxfer.integrations.fastdeploy.communicator import RDMACommunicator
from kvxfer.settings import EndpointSettings
from kvxfer.util.process import Child

_HOST = "127.0.0.1"


class _Communicator(RDMACommunicator):
    """The original's interface tells neither the port nor the transport that was chosen."""

    @property
    def endpoint(self) -> Endpoint:
        return self._endpoint


class Communicating(Side):
    def allocate(self, spec: CacheSpec, num_blocks: int) -> KVCache:
        return KVCache(plain_memory(spec, num_blocks, self.device))

    def start(self) -> str | None:
        memory, spec = self.cache.memory, self.cache.spec
        k, v, k_scale, v_scale = (
            [memory.addresses[0] + memory.placement.views[n, part].offset for n in spec.held_layers]
            for part in PARTS
        )
        size, scale_size = map(spec.held_groups[0].block_bytes, ("k", "k_scale"))
        role = "prefill" if self.place.sending else "decode"
        os.environ |= {
            "KVXFER_TRANSPORT": self.place.settings.transport,
            "KVXFER_LISTEN_HOST": _HOST,
        }
        self._comm = _Communicator(
            role, 0, "0", k, v, self.cache.num_blocks, size, k_scale, v_scale, scale_size
        )
        return self._comm.endpoint.address

    def connect(self, destination: str) -> dict[str, Any]:
        self._port = str(parse_address(destination)[1])
        if self._comm.connect(_HOST, self._port):
            raise SetupError("connect failed")
        return {"transport": self._comm.endpoint.connect(destination, 30)["transport"]}

    def aim(self, tables: list[bytes], mode: str = "") -> None:
        pairs = zip(self.tables.values(), tables, strict=True)
        self._ids = [(ours.tolist(), np.frombuffer(raw, np.int64).tolist()) for ours, raw in pairs]

    def send(self) -> list[float]:
        """Return each call's seconds."""
        layers = self.cache.spec.held_layers
        return [timed(self._write, *ids, layer) for layer in layers for ids in self._ids]

    def _write(self, local: list[int], remote: list[int], layer: int) -> None:
        if self._comm.write_cache(_HOST, self._port, local, remote, layer):
            raise SetupError("write_cache failed")


def measure(options: argparse.Namespace) -> Row:
    settings = EndpointSettings(transport=options.transport, device=options.device)
    pattern, warmups, iterations = options.pattern, options.warmup_iters, options.benchmark_iters
    work = reference_workload(pattern)
    pool = spec_to_dict(work.spec), work.pool_blocks
    prefill = Communicating(Place(True, settings))
    calls: list[float] = []
    seconds = 0.0
    with closing(Child("decode", partial(Communicating, Place(False, settings)))) as decode:
        prefill.open(*pool)
        about = prefill.connect(decode.call("open", *pool))
        for number in range(warmups + iterations):
            draw = str(number), work.requests, work.blocks, pattern
            prefill.prepare(*draw)
            prefill.aim(decode.call("prepare", *draw))
            if number == warmups:
                calls, seconds = [], 0.0
            seconds += timed(lambda into: into.extend(prefill.send()), calls)
            if wrong := decode.call("check"):
                raise SetupError(wrong)
    nbytes = iterations * work.nbytes
    same_path = replace(settings, transport=about["transport"], device=prefill.device)
    return {
        **about,
        "device": prefill.device,
        "pattern": pattern,
        "cores": len(os.sched_getaffinity(0)),
        "bytes": nbytes,
        "seconds": seconds,
        "gb_per_s": nbytes / seconds / 1e9,
        "call": microseconds(calls),
        "verified": True,
        "limit": _limit(same_path, work.nbytes),
    }


def _limit(settings: EndpointSettings, nbytes: int) -> Row:
    """An iteration's bytes by one plain copy, or over one raw TCP stream."""
    with Pair("limits", settings, None) as pair:
        if settings.transport in ("shm", "cuda-ipc"):
            name, spent = "one plain copy", pair.source.call("copy", nbytes, 4)
        else:
            port = pair.destination.call("listen")
            name, spent = "one raw TCP stream", pair.both("stream", port, 1, nbytes, 4)[0]
    return {"name": name, "gb_per_s": nbytes / statistics.median(spent[1:]) / 1e9}


def _lines(report: Row) -> Iterator[str]:
    yield "{transport} on {device}, {pattern}, {cores} cores".format(**report)
    yield "rdma_comm: {gb_per_s:.2f} GB/s, verified".format(**report)
    yield "a call: p50 {p50_us:.0f} us, p99 {p99_us:.0f} us".format(**report["call"])
    yield "{name}: {gb_per_s:.2f} GB/s".format(**report["limit"])


if __name__ == "__main__":
    parser = flags.reference_flags("fastdeploy", __doc__)
    parser.add_argument("--warmup-iters", type=flags.at_least(0), default=2)
    parser.add_argument("--benchmark-iters", type=flags.at_least(1), default=10)
    flags.run(parser, measure, _lines)
