"""Decode's decisions: which requests wait for a cache, from whom, and with or without blocks."""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvxfer.errors import printable
from kvxfer.integrations.common.bootstrap import Engine
from kvxfer.integrations.common.directory import Directory
from kvxfer.integrations.vllm import params
from kvxfer.integrations.vllm.internals import is_loading
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.prompts import Prompt
from kvxfer.integrations.vllm.step import Claim, Load, Report, Step, Tables
from kvxfer.protocol.contents import Contents

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 1.0
"""How long a load may hold blocks that others lack, while prefill has not begun on it."""


class Blocks(Protocol):
    """What can be done about the blocks of a request that vLLM counts as loading."""

    def requeue(self, request: Any) -> None: ...

    def keep_uncached(self, request: Any, table: int, index: int) -> bool: ...


@dataclass
class _Wanted:
    request: Any
    key: TransferKey
    sources: Future[Engine]
    prompt: Future[Prompt] | None = None
    skip: int = 0
    needs_offer: bool = False
    """It gave its blocks back, and takes none until prefill has begun on it."""
    patient_until: float = 0.0
    # What the workers have said of the load so far.
    postponed: int = 0
    missed: bool = False
    partial: list[tuple[int, int]] = field(default_factory=list)

    def follow_prefill(self) -> None:
        """Once `sources` is done, want as many tokens as that prefill sends."""
        if not self.sources.exception():
            count = self.request.num_prompt_tokens - self.sources.result().held_back
            self.key = self.key._replace(num_tokens=max(count, 0))


class DecodeScheduler:
    """A load that cannot start still takes blocks, and then fails, so that vLLM's policy decides.

    shares_prefixes: vLLM's prefix cache is on, so a prompt's samples can share what one has loaded.
    by_priority: vLLM schedules by its requests' priorities, so their caches move by them too.
    """

    def __init__(
        self,
        directory: Directory,
        describe: Callable[[Any], Future[Prompt]],
        blocks: Blocks,
        num_workers: int = 1,
        shares_prefixes: bool = False,
        clock: Callable[[], float] = time.monotonic,
        by_priority: bool = False,
    ) -> None:
        self._directory, self._describe, self._blocks = directory, describe, blocks
        self._num_workers, self._shares_prefixes, self._clock = num_workers, shares_prefixes, clock
        self._by_priority = by_priority
        # These are by vLLM's ids. The unclaimed are waiting too.
        self._waiting: dict[str, _Wanted] = {}
        self._unclaimed: dict[str, _Wanted] = {}
        self._loading: dict[str, _Wanted] = {}
        self._names: set[str] = set()  # of the keys of all three
        self._first_samples: dict[str, Any] = {}  # the request that loads each prompt
        self._arrived: list[Any] = []  # requests whose blocks vLLM is yet to cache
        self._unwanted: list[_Wanted] = []
        self._step = Step()

    @property
    def busy(self) -> bool:
        """Whether a prefill is yet to be told that it may free its blocks."""
        return bool(self._unwanted)

    @property
    def waiting(self) -> Collection[str]:
        """The requests that want a cache, and have no blocks for it yet."""
        return self._waiting.keys()

    @property
    def loading(self) -> bool:
        return bool(self._loading)

    def add(self, request: Any) -> None:
        """Take a request with `do_remote_prefill`."""
        name = request.request_id
        try:
            key = params.read_key(request, params.wanted_transfer_id(request))
            if key.name in self._names:
                raise ValueError(f"the transfer_id of {key.name} is in use")
            sources = self._directory.find(*params.read_prefill(request))
        except params.Unpaired as why:
            log.warning("decode computes request %s itself: %s", printable(name), why)
            return
        except ValueError as error:
            sources = Future()
            sources.set_exception(error)
            wanted = _Wanted(request, TransferKey("", request.num_prompt_tokens - 1), sources)
        else:
            wanted = _Wanted(request, key, sources, self._describe(request))
            self._unclaimed[name] = wanted
            self._names.add(key.name)
            if request.abort_immediately:  # it stands for all that vLLM has just refused
                self._unwanted.append(_Wanted(request, key.whole_request, sources))
        self._waiting[name] = wanted

    def match(self, request: Any, local_tokens: int, model: Contents | None) -> int | None:
        """Return how many tokens will be loaded after the local ones, or None to be asked again."""
        if (wanted := self._waiting.get(request.request_id)) is None:
            return 0
        if not wanted.sources.done() or wanted.needs_offer:
            return None
        wanted.follow_prefill()
        if wanted.prompt:
            if model is None or not wanted.prompt.done() or self._follows(wanted):
                return None
            wanted.key = wanted.prompt.result().complete(wanted.key, model)
        wanted.skip = min(local_tokens, wanted.key.num_tokens)
        return wanted.key.num_tokens - wanted.skip

    def start(self, request: Any, tables: Tables, num_tokens: int) -> None:
        """The request has its blocks, and waits for `num_tokens` tokens.

        vLLM may admit it with none whatever `match` said, for prompt logprobs or another connector.
        After a failure or a preemption there is no second load, and vLLM computes the prompt.
        """
        name = request.request_id
        wanted = self._waiting.pop(name)
        self._unclaimed.pop(name, None)
        key = wanted.key
        found = wanted.sources.done() and not wanted.sources.exception()
        if not num_tokens and found and key.num_tokens and key.tag:
            load = Load(None, key, tables, key.num_tokens, wanted.sources.result().workers)
            self._step.loads.append(load)
            self._forget(wanted)
        elif not num_tokens:
            self._decline(wanted)
        elif not found or wanted.skip + num_tokens != key.num_tokens:
            why = wanted.sources.exception() or "vLLM wants only a part of it"
            log.warning("request %s gets no cache: %s", printable(name), why)
            self._step.failed.append(name)
            self._decline(wanted)
        else:
            wanted.patient_until = self._clock() + PATIENCE_SECONDS
            self._loading[name] = wanted
            self._first_samples.setdefault(key.prompt, request)
            sources = wanted.sources.result().workers
            priority = params.read_priority(request) if self._by_priority else 0
            self._step.loads.append(Load(name, key, tables, wanted.skip, sources, priority))

    def update(self, report: Report, ended: Iterable[str]) -> None:
        """Take what the workers say. The loads in `ended` have ended at all, well or not."""
        for name in report.postponed:
            if wanted := self._loading.get(name):
                wanted.postponed += 1
                wanted.needs_offer |= wanted.postponed == 1
        for name in report.offered:
            if wanted := self._loading.get(name) or self._waiting.get(name):
                wanted.needs_offer = False
        for name in report.missed:
            if wanted := self._loading.get(name):
                wanted.missed = True
        for name, table, index in report.partial:
            if wanted := self._loading.get(name):
                wanted.partial.append((table, index))
        for name in ended:
            if wanted := self._loading.pop(name, None):
                self._load_ended(wanted)

    def model_changed(self, concerns: Callable[[Any], bool]) -> None:
        """What was asked for under the old model must not enter the new one's prefix cache."""
        for wanted in self._loading.values():
            wanted.missed |= concerns(wanted.request)
        for request in filter(is_loading, self._arrived):
            if concerns(request):
                self._blocks.requeue(request)

    def finish(self, name: str) -> None:
        """A request has ended, perhaps before its load."""
        self._unclaimed.pop(name, None)
        if wanted := self._waiting.pop(name, None) or self._loading.pop(name, None):
            self._decline(wanted)

    def plan(self, step: Step, short: bool = False) -> None:
        """Add decode's work to the next step. `short`: the engine lacks blocks, or is pausing."""
        step.loads, step.failed = self._step.loads, self._step.failed
        self._step = Step()
        self._first_samples = {p: r for p, r in self._first_samples.items() if is_loading(r)}
        self._arrived = list(filter(is_loading, self._arrived))
        for name in [name for name, wanted in self._unclaimed.items() if wanted.sources.done()]:
            wanted = self._unclaimed.pop(name)
            wanted.follow_prefill()
            if wanted.key.num_tokens and not wanted.sources.exception():
                step.claims.append(Claim(name, wanted.key, wanted.sources.result().workers))
        # Prefill may be waiting for blocks too, which a request in our own queue would free.
        now = self._clock()
        for wanted in self._loading.values() if short else ():
            if now >= wanted.patient_until:
                wanted.patient_until = now + PATIENCE_SECONDS
                step.postponed.append(wanted.key)
        unwanted, self._unwanted = self._unwanted, []
        for wanted in unwanted:
            if not wanted.sources.done():
                self._unwanted.append(wanted)
            elif not wanted.sources.exception():
                step.declined.append((wanted.key, wanted.sources.result().workers))

    def _follows(self, wanted: _Wanted) -> bool:
        """Whether another sample is loading this prompt, which will then be in the prefix cache."""
        first = self._first_samples.get(wanted.key.prompt)
        return self._shares_prefixes and first is not None and is_loading(first)

    def _load_ended(self, wanted: _Wanted) -> None:
        request = wanted.request
        if wanted.postponed == self._num_workers:
            wanted.postponed, wanted.missed = 0, False
            self._waiting[request.request_id] = wanted
            self._blocks.requeue(request)
        elif (
            wanted.postponed  # by only some workers, as prefill began just then
            or wanted.missed
            or not all(self._blocks.keep_uncached(request, *block) for block in wanted.partial)
        ):
            self._blocks.requeue(request)
            self._decline(wanted)
        else:
            self._arrived.append(request)
            self._forget(wanted)

    def _decline(self, wanted: _Wanted) -> None:
        self._forget(wanted)
        self._unwanted.append(wanted)

    def _forget(self, wanted: _Wanted) -> None:
        self._names.discard(wanted.key.name)
