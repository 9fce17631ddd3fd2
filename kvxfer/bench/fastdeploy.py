"""The reference workload through `rdma_comm`: one blocking `write_cache` a request and layer.

The pools are ordinary memory, as an engine's are. Every iteration has fresh block tables and a
poisoned destination, which decode checks outside the timed part.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from dataclasses import replace
from multiprocessing.managers import BaseManager
from typing import Any

import numpy as np

from kvxfer import CacheSpec, KVCache, SetupError
from kvxfer.bench.transfer.experiments import reference_workload
from kvxfer.bench.transfer.pair import Pair, Row, microseconds
from kvxfer.bench.transfer.side import Place, Side, timed
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.cache.spec import PARTS, spec_to_dict
from kvxfer.control.address import parse_address
from kvxfer.integrations.fastdeploy.communicator import RDMACommunicator
from kvxfer.settings import TRANSPORTS, EndpointSettings
from kvxfer.workload.settings import PATTERNS

_HOST = "127.0.0.1"


class Communicating(Side):
    def allocate(self, spec: CacheSpec, num_blocks: int) -> KVCache:
        placement = dense_placement(spec, num_blocks, self.device != "cpu")
        (size,) = placement.region_sizes
        if self.device == "cpu":
            array = np.ones(size + 4096, np.uint8)
            return KVCache(Memory(placement, (-(-array.ctypes.data // 4096) * 4096,), None, array))
        import torch

        tensor = torch.empty(size, dtype=torch.uint8, device=self.device)
        return KVCache(Memory(placement, (tensor.data_ptr(),), tensor.device.index, tensor))

    def start(self) -> str | None:
        memory, spec = self.cache.memory, self.cache.spec
        k, v, k_scale, v_scale = (
            [memory.addresses[0] + memory.placement.views[n, part].offset for n in spec.held_layers]
            for part in PARTS
        )
        size, scale_size = map(spec.held_groups[0].block_bytes, ("k", "k_scale"))
        role = "prefill" if self.place.sending else "decode"
        os.environ |= {"KVXFER_TRANSPORT": self.place.link.transport, "KVXFER_LISTEN_HOST": _HOST}
        self._comm = RDMACommunicator(
            role, 0, "0", k, v, self.cache.num_blocks, size, k_scale, v_scale, scale_size
        )
        return self._comm._endpoint.address

    def connect(self, destination: str) -> dict[str, Any]:
        self._port = str(parse_address(destination)[1])
        if self._comm.connect(_HOST, self._port):
            raise SetupError("connect failed")
        return {"transport": self._comm._endpoint.connect(destination, 30)["transport"]}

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


class _Elsewhere(BaseManager):
    """Keeps decode in a process of its own."""

    decode: Any


_Elsewhere.register("decode", Communicating)


def measure(link: EndpointSettings, pattern: str, warmups: int, iterations: int) -> Row:
    work = reference_workload(pattern)
    pool = spec_to_dict(work.spec), work.pool_blocks
    prefill = Communicating(Place(True, link, _HOST, _HOST))
    calls: list[float] = []
    seconds = 0.0
    with _Elsewhere(ctx=multiprocessing.get_context("spawn")) as elsewhere:
        decode = elsewhere.decode(prefill.place._replace(sending=False))
        prefill.open(*pool)
        about = prefill.connect(decode.open(*pool))
        for number in range(warmups + iterations):
            draw = str(number), work.requests, work.blocks, pattern
            prefill.prepare(*draw)
            prefill.aim(decode.prepare(*draw))
            if number == warmups:
                calls, seconds = [], 0.0
            seconds += timed(lambda into: into.extend(prefill.send()), calls)
            if wrong := decode.check():
                raise SetupError(wrong)
    nbytes = iterations * work.nbytes
    same_path = replace(link, transport=about["transport"], device=prefill.device)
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


def _limit(link: EndpointSettings, nbytes: int) -> Row:
    """An iteration's bytes by one plain copy, or over one raw TCP stream."""
    with Pair("limits", link, None) as pair:
        if link.transport in ("shm", "cuda-ipc"):
            name, spent = "one plain copy", pair.source.call("copy", nbytes, 4)
        else:
            port = pair.destination.call("listen")
            name, spent = "one raw TCP stream", pair.both("stream", port, 1, nbytes, 4)[0]
    return {"name": name, "gb_per_s": nbytes / statistics.median(spent[1:]) / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kvxfer.bench.fastdeploy", description=__doc__)
    parser.add_argument("--transport", default="auto", choices=TRANSPORTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pattern", default="scattered", choices=PATTERNS)
    parser.add_argument("--warmup-iters", type=int, default=2)
    parser.add_argument("--benchmark-iters", type=int, default=10)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.warmup_iters < 0 or options.benchmark_iters < 1:
        parser.error("--warmup-iters must be 0 or more, and --benchmark-iters 1 or more")
    link = EndpointSettings(transport=options.transport, device=options.device)
    try:
        report = measure(link, options.pattern, options.warmup_iters, options.benchmark_iters)
    except (ValueError, RuntimeError) as error:
        raise SystemExit(f"error: {error}") from None
    if options.json:
        return print(json.dumps(report))
    print("{transport} on {device}, {pattern}, {cores} cores".format(**report))
    print("rdma_comm: {gb_per_s:.2f} GB/s, verified".format(**report))
    print("a call: p50 {p50_us:.0f} us, p99 {p99_us:.0f} us".format(**report["call"]))
    print("{name}: {gb_per_s:.2f} GB/s".format(**report["limit"]))


if __name__ == "__main__":
    main()
