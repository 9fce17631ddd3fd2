"""`share_prefixes` in a worker: it moves prefixes through prefill's and decode's endpoints."""

from collections.abc import Callable
from typing import Any

from kvxfer import Transfer, TransferError
from kvxfer.endpoint.arguments import expect_request, send_request
from kvxfer.endpoint.duplex import keep_apart
from kvxfer.endpoint.transfer import slots_of
from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.step import PrefixEnd, PrefixLoad, PrefixMove, Report, Step
from kvxfer.util.limits import MIN_PRIORITY


class PrefixWorker:
    """Call it from the thread, and on the stream, that runs the model.

    Every cache between a prefill and a decode passes a prefix. One from a holder that is computing
    has the very lowest priority, which leaves that engine its cores.
    """

    def __init__(
        self,
        layout: Layout,
        sending: PrefillWorker,
        receiving: DecodeWorker,
        adapters: Callable[[Any], str] = str,
    ) -> None:
        self._layout, self._adapters = layout, adapters
        self._sending, self._receiving = sending, receiving
        # By the transfers' ids.
        self._sends: dict[str, Transfer] = {}
        self._loads: dict[str, tuple[PrefixLoad, Transfer]] = {}
        self._loaded: set[str] = set()
        self._report = Report()
        self.open()

    def open(self) -> None:
        """After the two others have opened their endpoints."""
        keep_apart(self._sending.sender, self._receiving.receiver)

    def close(self) -> None:
        """The two others close the endpoints, which ends our transfers."""

    @property
    def busy(self) -> bool:
        return bool(self._sends or self._loads)

    def serve(self, step: Step) -> None:
        """Before the forward pass, which writes none of these blocks."""
        for move in step.served:
            try:
                self._sends[move.key.name] = self._send(move, MIN_PRIORITY + (not step.computes))
            except ValueError as error:
                refusal = TransferError("internal", f"the holder cannot send it: {error}")
                self._sending.sender.reject(move.key.name, refusal.message)
                self._report.served.append(PrefixEnd(move.key.name, refusal))
        for transfer in filter(None, map(self._sends.get, step.recalled)):
            full = TransferError("limit", "the holder needs the blocks")
            self._sending.sender.cancel(transfer, full)

    def fetch(self, step: Step) -> None:
        for load in step.fetched:
            try:
                self._loads[load.move.key.name] = load, self._expect(load)
            except ValueError as error:
                self._receiving.receiver.reject(load.move.key.name, str(error), load.sources)
                self._ended(load, TransferError("internal", f"it cannot be loaded: {error}"))
        for _, transfer in filter(None, map(self._loads.get, step.abandoned)):
            transfer.cancel()

    def finished(self) -> set[str]:
        """Return each request once, when its load has ended. The report says how."""
        for id in [id for id, transfer in self._sends.items() if transfer.done]:
            self._report.served.append(PrefixEnd(id, self._sends.pop(id).error))
        for id in [id for id, (_, transfer) in self._loads.items() if transfer.done]:
            load, transfer = self._loads.pop(id)
            self._ended(load, transfer.error)
        loaded, self._loaded = self._loaded, set()
        return loaded

    def report(self) -> Report:
        report, self._report = self._report, Report()
        return report

    def _send(self, move: PrefixMove, priority: int) -> Transfer:
        (key, tables, timeout), sender = move, self._sending.sender
        blocks = self._layout.blocks(tables, key.num_tokens)
        request = send_request(
            sender.pool, key.name, None, blocks, key.num_tokens, timeout, key.tag
        )
        contents = key.all_contents(self._layout.contents, self._adapters)
        transfer = sender.send(request._replace(priority=priority, contents=contents))
        for layer in self._layout.layers.values():
            sender.progress.publish(layer, slots_of([transfer]))
        return transfer

    def _expect(self, load: PrefixLoad) -> Transfer:
        (key, tables, timeout), receiver = load.move, self._receiving.receiver
        if not load.sources:
            raise ValueError("vLLM wants only a part of it")
        blocks = self._layout.blocks(tables, key.num_tokens)
        request = expect_request(
            receiver.pool,
            key.name,
            blocks,
            key.num_tokens,
            load.skip,
            timeout,
            key.tag,
            load.sources,
        )
        contents = key.all_contents(self._layout.contents, self._adapters)
        return receiver.expect(request._replace(contents=contents))

    def _ended(self, load: PrefixLoad, error: TransferError | None) -> None:
        key, exact_windows = load.move.key, self._receiving.receiver.exact_windows
        partial = self._layout.partial_blocks(key.num_tokens, load.skip, key.name in exact_windows)
        exact_windows.discard(key.name)
        self._report.fetched.append(PrefixEnd(key.name, error, load.request, tuple(partial)))
        self._loaded.add(load.request)
