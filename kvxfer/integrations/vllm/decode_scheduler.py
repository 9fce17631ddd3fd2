"""Decode's decisions: which requests wait for a cache, and from whom."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kvxfer.errors import printable
from kvxfer.integrations.vllm.directory import Directory
from kvxfer.integrations.vllm.params import Ticket, read_prefill, read_ticket
from kvxfer.integrations.vllm.step import Load, Step, Tables

log = logging.getLogger(__name__)


@dataclass
class _Wanted:
    ticket: Ticket
    sources: Future[list[str]]
    skip: int = 0


class DecodeScheduler:
    """A load that cannot start is still claimed, and then fails, so that vLLM's policy decides."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._waiting: dict[str, _Wanted] = {}
        self._loading: dict[str, _Wanted] = {}
        self._unwanted: list[_Wanted] = []
        self._step = Step()

    @property
    def busy(self) -> bool:
        """Whether a prefill is yet to be told that it may free its blocks."""
        return bool(self._unwanted)

    def add(self, request: Any) -> None:
        """Take a request with `do_remote_prefill`."""
        sources: Future[list[str]] = Future()
        try:
            ticket = read_ticket(request)
            others = (*self._waiting.values(), *self._loading.values())
            if any(other.ticket.name == ticket.name for other in others):
                raise ValueError(f"the transfer_id of {ticket.name} is in use")
            sources = self._directory.find(*read_prefill(request))
        except ValueError as error:
            ticket = Ticket("", request.num_prompt_tokens - 1, b"")
            sources.set_exception(error)
        self._waiting[request.request_id] = _Wanted(ticket, sources)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """Return how many tokens will be loaded after the local ones, or None to be asked again."""
        if (wanted := self._waiting.get(request.request_id)) is None:
            return 0
        if not wanted.sources.done():
            return None
        wanted.skip = min(local_tokens, wanted.ticket.num_tokens)
        return wanted.ticket.num_tokens - wanted.skip

    def start(self, request: Any, tables: Tables, num_tokens: int) -> None:
        """The request has its blocks, and waits for `num_tokens` tokens.

        There is one load for a request: after a failure or a preemption, vLLM computes the prompt.
        """
        name = request.request_id
        if (wanted := self._waiting.pop(name, None)) is None:
            return
        ticket, error = wanted.ticket, wanted.sources.exception()
        if not num_tokens:
            if ticket.num_tokens and not error:
                load = Load(None, ticket, tables, ticket.num_tokens, wanted.sources.result())
                self._step.loads.append(load)
        elif error or wanted.skip + num_tokens != ticket.num_tokens:
            why = error or "vLLM wants only a part of it"
            log.warning("request %s gets no cache: %s", printable(name), why)
            self._step.failed.append(name)
            self._unwanted.append(wanted)
        else:
            self._loading[name] = wanted
            sources = wanted.sources.result()
            self._step.loads.append(Load(name, ticket, tables, wanted.skip, sources))

    def loaded(self, name: str) -> None:
        """A load has ended, well or not."""
        self._loading.pop(name, None)

    def finish(self, name: str) -> None:
        """A request has ended, perhaps before its load."""
        if wanted := self._waiting.pop(name, None) or self._loading.pop(name, None):
            self._unwanted.append(wanted)

    def plan(self, step: Step) -> None:
        """Add decode's work to the next step."""
        step.loads, step.failed = self._step.loads, self._step.failed
        self._step = Step()
        unwanted, self._unwanted = self._unwanted, []
        for wanted in unwanted:
            if not wanted.sources.done():
                self._unwanted.append(wanted)
            elif not wanted.sources.exception():
                step.declined.append((wanted.ticket, wanted.sources.result()))
