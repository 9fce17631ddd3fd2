"""The workload's half of a decode daemon: it sizes the pool, registers its calls, and reports."""

import math
from typing import Any

from kvxfer.control.rpc import Call, RpcServer
from kvxfer.daemon.decode import Decode
from kvxfer.daemon.geometry import pool_spec
from kvxfer.daemon.node import Node
from kvxfer.daemon.settings import DECODE_BLOCKS
from kvxfer.workload.client import HANDLERS, Client, Shared
from kvxfer.workload.messages import Gather
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.prefixes import Prefixes
from kvxfer.workload.rendezvous import Rendezvous
from kvxfer.workload.results import Arrivals, Report
from kvxfer.workload.settings import DecodeRunSettings


class Checker:
    """Listens from construction on. `run` serves until `node.stop`, drains, and reports.

    With `request_tokens`, the length of its only client's requests, the pool defaults to what that
    workload needs.
    """

    def __init__(
        self, node: Node, settings: DecodeRunSettings, request_tokens: int | None = None
    ) -> None:
        spec, model = pool_spec(node), None
        tokens, at_once = request_tokens, 2 * settings.num_queries
        if settings.model:
            from kvxfer.workload.llama import Llama

            model = Llama(settings.model, spec, node.device)
            spec, limit = model.spec, settings.max_new_tokens
            lengths = [len(model.encode(text, limit)) + limit for text in settings.prompt]
            tokens, at_once = max(lengths, default=1), len(lengths)
        blocks = (
            math.ceil(tokens / spec.block_size) if tokens else settings.blocks_per_transfer or 1
        )
        node.allocate(spec, at_once * blocks if request_tokens else DECODE_BLOCKS, blocks)
        pattern = Pattern(node.cache)
        prefixes = Prefixes(node.allocator, spec.block_size) if settings.prefix_cache else None

        arrivals = Arrivals()
        self.daemon = Decode(node, settings, lambda each: arrivals.add([each], each.seconds))
        self._shared = Shared(node, self.daemon.receiver, arrivals, pattern, model, prefixes)
        self._clients: dict[str, Client] = {}  # those that are connected
        self._rendezvous = Rendezvous()
        calls = RpcServer()
        calls.on(Gather, self._rendezvous.gather)
        for kind in HANDLERS:
            calls.on(kind, self._on_call)
        calls.on_leave(self._on_leave)
        self.daemon.serve(calls)

    def run(self) -> Report:
        self.daemon.run(self._shared.running)
        return self._shared.arrivals.report(self._shared.node.cache)

    def _on_call(self, call: Call[Any]) -> None:
        if call.peer not in self._clients:
            self._clients[call.peer] = Client(self._shared)
            self.daemon.served = True
        self._clients[call.peer].submit(call)

    def _on_leave(self, peer: str) -> None:
        self._rendezvous.leave(peer)
        if client := self._clients.pop(peer, None):
            client.leave()
