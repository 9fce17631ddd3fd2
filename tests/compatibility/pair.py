"""A sender and a receiver of unlike shapes, each in a build of its own, and requests for them."""

import itertools
import random
from typing import Any, NamedTuple

import pytest

from tests.compatibility.pool import NUM_BLOCKS
from tests.harness.endpoints import Path, until

# Only a receiver that pulls needs an allocated pool, and with it torch, which is slow to load.
TCP, SHM = Path("tcp", private=True), Path("shm")
PATHS = [
    pytest.param(TCP, id="tcp"),
    pytest.param(SHM, id="shm"),
    pytest.param(Path("shm", private=True), id="shm-ring"),
    pytest.param(Path("rdma", private=True), id="rdma", marks=pytest.mark.rdma),
]
ROLES = ("sender", "receiver")
LAYERS = range(4)
TOKENS = 200
MODEL = {"num_layers": len(LAYERS), "num_kv_heads": 2, "head_dim": 64, "dtype": "float32"}
LISTEN = "127.0.0.1:0"
_seeds = itertools.count()


def shape(block_size, layout, hybrid):
    """Only a hybrid has `layout`, for its window. So fragments are both large and small."""
    groups = [
        {"name": "full", "layers": [0, 3]},
        {"name": "window", "layers": [1], "window": 150, "layout": layout, "scales": True},
        {"name": "state", "layers": [2], "state": True},
    ]
    return MODEL | {"block_size": block_size, "layout": "NHD", "groups": groups if hybrid else []}


class Request(NamedTuple):
    id: str
    seed: int
    src: Any
    dst: Any


class Pair:
    """`hybrid` means cache groups, a secret, and checksums that only the listener asks for."""

    def __init__(
        self, sending, receiving, path, listener, hybrid=False, seconds=45, peer_timeout=60
    ):
        def end(build, kind, block_size, layout):
            listens = kind.lower() == listener
            return build.end(
                kind,
                shape(block_size, layout, hybrid),
                path.private,
                transport=path.transport,
                listen=LISTEN if listens else None,
                checksum=hybrid and listens,
                secret="a secret for these tests alone" if hybrid else None,
                network={"peer_timeout": peer_timeout},
            )

        self.sender = end(sending, "Sender", 16, "NHD")
        self.receiver = end(receiving, "Receiver", 24, "HND")
        self.transport, self._seconds = path.transport, seconds
        self._groups = [group["name"] for group in shape(0, "", hybrid)["groups"]]

    def request(self, name):
        """A new request, in the sender's pool."""
        seed = next(_seeds)
        rng = random.Random(seed)

        def blocks():
            tables = {group: rng.sample(range(NUM_BLOCKS), 13) for group in self._groups}
            return tables or rng.sample(range(NUM_BLOCKS), 13)

        request = Request(f"{name} #{seed}", seed, blocks(), blocks())
        self.sender.poison()
        self.sender.fill(request.src, TOKENS, seed)
        return request

    def send(self, request, **arguments):
        usual = {"blocks": request.src, "num_tokens": TOKENS, "timeout": self._seconds}
        self.sender.send(request.id, to=self.receiver.address, **usual | arguments)

    def expect(self, request, **arguments):
        usual = {"blocks": request.dst, "num_tokens": TOKENS, "timeout": self._seconds}
        self.receiver.expect(request.id, source=self.sender.address, **usual | arguments)

    def wait_for_layers(self, request, layers, skip=0, upto=TOKENS):
        def landed():
            assert not self.receiver.on(request.id, "done"), self.receiver.outcome(request.id)
            return self.receiver.holds(layers, request.dst, TOKENS, request.seed, skip, upto)

        until(landed, what=f"layers {layers} of {request.id} land")

    def check_ended(self, request, reason):
        outcomes = self.sender.outcome(request.id), self.receiver.outcome(request.id)
        reasons = {outcome.partition(":")[0] for outcome in outcomes}
        assert reasons == {reason}, f"{request.id} ended with {outcomes}"

    def check_arrived(self, request, skip=0):
        """The whole pool is checked, so a late write by an earlier transfer shows here too."""
        self.check_ended(request, "ok")
        right = self.receiver.holds_only(request.dst, TOKENS, request.seed, skip)
        assert right, f"the receiver's pool is wrong after {request.id}"
        self.receiver.poison()

    def start(self, name, layers=LAYERS, **arguments):
        """Begin a transfer at both ends, with these layers ready."""
        request = self.request(name)
        self.expect(request)
        self.send(request, **arguments)
        self.sender.ready(request.id, layers)
        return request

    def move(self, name):
        self.check_arrived(self.start(name))
