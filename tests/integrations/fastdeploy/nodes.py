"""An `rdma_comm` user in a process of its own, and what its pool must hold."""

import logging.handlers
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from kvxfer.gpu.driver import call, on_device
from kvxfer.integrations.fastdeploy import FOLDER
from tests.harness.endpoints import Remote, until

HOST = "127.0.0.1"
POISON = 0xEE
GUARD_BYTES = 256


class Pool(NamedTuple):
    """Tensors cut from one allocation, with a guard before each and after the last."""

    sizes: tuple = (16384, 16384, 256, 256)
    """A block's bytes in K, V and their scales; 0 for a part that is not there."""
    layers: int = 3
    blocks: int = 12

    def times(self, ranks):
        return self._replace(sizes=tuple(size * ranks for size in self.sizes))

    def offset(self, layer, part):
        before = layer * sum(self.sizes) + sum(self.sizes[:part])
        return before * self.blocks + GUARD_BYTES * (4 * layer + part + 1)

    def contents(self, seed=None):
        """Random bytes, none of them the poison; or without a seed, only poison."""
        size = self.offset(self.layers, 0)
        if seed is None:
            return np.full(size, POISON, np.uint8)
        return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8) & 0x7F

    def arguments(self, address):
        """The constructor's fourth to tenth."""
        k, v, k_scale, v_scale = (
            [address + self.offset(layer, part) for layer in range(self.layers) if size]
            for part, size in enumerate(self.sizes)
        )
        return [k, v, self.blocks, self.sizes[0], k_scale, v_scale, self.sizes[2]]


def apply(expected, into, source, pool, local, remote, layer, index=0):
    """Do to `expected`, the bytes of the pool `into`, what one write must do."""
    for part, (size, whole) in enumerate(zip(pool.sizes, into.sizes, strict=True)):
        for ours, theirs in zip(local, remote, strict=True):
            start = pool.offset(layer, part) + ours * size
            end = into.offset(layer, part) + theirs * whole + index * size
            expected[end : end + size] = source[start : start + size]


def load_module():
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    import rdma_comm

    return rdma_comm


class Node:
    """What runs in the child."""

    def __init__(self, role, pool, device, seed, form, tp, port, env):
        for name in [name for name in os.environ if name.startswith(("KVXFER_", "KVCACHE_"))]:
            del os.environ[name]
        os.environ.update(env)
        self.log = logging.handlers.BufferingHandler(10_000)
        logging.getLogger("kvxfer").addHandler(self.log)
        self.bytes, self.on_gpu = pool.contents(seed), device == "cuda"
        self.address = self.bytes.ctypes.data
        if self.on_gpu:
            with on_device(0):
                self.address = int(call("cuMemAlloc", self.bytes.size))
                call("cuMemcpyHtoD", self.address, self.bytes.ctypes.data, self.bytes.size)
                call("cuCtxSynchronize")
        rest = pool.arguments(self.address)
        rest = {7: rest[:4], 9: [*rest[:4], *tp], 12: [*rest, *tp]}[form]
        self.comm = load_module().RDMACommunicator(role, 0, port, *rest)

    def port(self):
        return (self.comm._endpoint.address or ":0").rpartition(":")[2]

    def connect(self, port, *tp_size):
        return self.comm.connect(HOST, port, *tp_size)

    def is_connected(self, port):
        return self.comm.is_connected(HOST, port)

    def write(self, port, *arguments):
        return self.comm.write_cache(HOST, port, *arguments)

    def write_together(self, writes, at_once=8):
        with ThreadPoolExecutor(at_once) as threads:
            return list(threads.map(lambda each: self.write(*each), writes))

    def go_deaf(self):
        self.comm._endpoint.reactor.__enter__()

    def hear_again(self, offers):
        until(lambda: len(self.comm._endpoint._handshake) == offers)
        self.comm._endpoint.reactor.__exit__()

    def peers(self):
        return self.comm._endpoint.status()["peers"]

    def logged(self):
        lines, self.log.buffer = self.log.buffer, []
        return "\n".join(line.getMessage() for line in lines)

    def contents(self):
        if self.on_gpu:
            with on_device(0):
                call("cuMemcpyDtoH", self.bytes.ctypes.data, self.address, self.bytes.size)
        return self.bytes


def _make(end, kind, arguments):
    end.made = kind(*arguments)


def _drop(end):
    end.made = None


def _ask(end, name, *arguments):
    return getattr(end.made, name)(*arguments)


class Child:
    """Has the methods of an object that lives in another process."""

    def __init__(self):
        self.remote = Remote()

    def make(self, kind, *arguments):
        self.remote.run(_make, kind, arguments)
        return self

    def __getattr__(self, name):
        return partial(self.remote.run, _ask, name)


_idle = []  # a new process takes seconds to load pyverbs on Soft-RoCE, so those are used again


class Nodes:
    """Starts nodes on one transport and device, and ends their processes afterwards."""

    def __init__(self, transport, device="cpu"):
        self.transport, self.device = transport, device
        self._children = []

    def child(self):
        reuse = _idle and self.transport == "rdma"
        self._children.append(child := _idle.pop() if reuse else Child())
        return child

    def start(self, role, pool, seed=None, form=12, tp=(1, 0), port="0", **env):
        env = {"KVXFER_TRANSPORT": self.transport} | env
        node = self.child().make(Node, role, pool, self.device, seed, form, tp, port, env)
        node.at = node.port()
        return node

    def pair(self, pool, **options):
        """A connected prefill, whose pool is `pool.contents(1)`, and its poisoned decode."""
        decode = self.start("decode", pool, **options)
        prefill = self.start("prefill", pool, seed=1, **options)
        assert prefill.connect(decode.at) == 0, prefill.logged()
        return prefill, decode

    def __enter__(self):
        return self

    def release(self, child):
        """End a node, but perhaps not its process."""
        self._children.remove(child)
        if self.transport == "rdma" and child.remote.process.is_alive():
            child.remote.run(_drop)
            _idle.append(child)
        else:
            child.remote.kill()

    def __exit__(self, *_):
        for child in list(self._children):
            self.release(child)
