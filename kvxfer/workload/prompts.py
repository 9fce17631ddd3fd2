"""The model's workload, as prefill runs it: compute a prompt, and have decode continue it."""

import math
import time

from kvxfer import CacheSpec, Sender
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.node import Node
from kvxfer.workload.llama import Llama
from kvxfer.workload.messages import Generate, Prompt
from kvxfer.workload.remote import RemoteDecode
from kvxfer.workload.results import Report
from kvxfer.workload.settings import PrefillRunSettings


class ModelWorkload:
    """An iteration is one prompt. Its time includes the compute that the transfer overlaps."""

    warmups = 0

    def __init__(
        self, node: Node, settings: PrefillRunSettings, decode: RemoteDecode, spec: CacheSpec
    ) -> None:
        self._node, self._settings, self._decode = node, settings, decode
        self._model = model = Llama(str(settings.model), spec, node.device)
        self._prompts = [model.encode(text, settings.max_new_tokens) for text in settings.prompt]
        self.iterations = len(self._prompts)
        self._count = 0
        self._results: dict[int, Report] = {}
        blocks = math.ceil(max(map(len, self._prompts)) / spec.block_size)
        node.allocate(model.spec, blocks, blocks)

    def iterate(self, sender: Sender, name: str, timed: bool) -> tuple[int, float, str | None]:
        node, settings = self._node, self._settings
        index = self._count % len(self._prompts)
        self._count += 1
        tokens, limit = self._prompts[index], settings.max_new_tokens
        blocks = math.ceil(len(tokens) / node.cache.spec.block_size)
        (table,) = node.allocator.reserve([blocks], settings.pattern).result()
        cached = self._decode.call(Prompt(settings.timeout, name, tokens, limit, settings.pattern))
        start = time.perf_counter()
        first_token, nbytes, tail = self._prefill(sender, name, table, tokens)
        seconds = time.perf_counter() - start
        digest = self._model.digest(node.cache, table, cached, len(tokens))
        node.allocator.free(table)
        reply = self._decode.call(Generate(settings.timeout + limit, first_token, digest, seconds))
        self._results[index] = {
            "prompt_tokens": len(tokens),
            "cached_tokens": cached,
            "after_compute_ms": tail * 1e3,
            "token_ids": reply["token_ids"],
            "text": self._model.decode(reply["token_ids"]),
        }
        return nbytes, seconds, reply["wrong"]

    def report(self) -> Report:
        """The last prompt's result, and under `prompts` each one's."""
        settings, results = self._settings, list(self._results.values())
        workload = {"model": settings.model, "max_new_tokens": settings.max_new_tokens}
        return {"workload": workload, **results[-1], "prompts": results}

    def _prefill(
        self, sender: Sender, id: str, table: Table, tokens: list[int]
    ) -> tuple[int, int, float]:
        """Return the first new token, the bytes sent, and the seconds waited after computing."""
        node, model, chunk = self._node, self._model, self._settings.chunk_tokens
        transfer = sender.send(
            id,
            to=self._decode.addresses,
            blocks=table,
            num_tokens=len(tokens),
            timeout=self._settings.timeout,
            upto=min(chunk, len(tokens)),
        )
        began = time.monotonic()

        def stored(layer: int) -> None:
            nonlocal began
            if node.trace:
                model.synchronize()  # or the span would show the launches, not the work
                node.trace.add("compute", id, layer, began, began := time.monotonic())
            transfer.ready(layer)

        for start in range(0, len(tokens), chunk):
            if transfer.error:
                raise transfer.error
            if start:
                transfer.renew(self._settings.timeout)
                transfer.extend(blocks=table, upto=min(start + chunk, len(tokens)))
            token = model.forward(node.cache, table, tokens[start : start + chunk], start, stored)
        computed = time.perf_counter()
        transfer.wait()
        return token, transfer.nbytes, time.perf_counter() - computed
