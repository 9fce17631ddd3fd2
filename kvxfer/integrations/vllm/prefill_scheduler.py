"""Prefill's decisions: which tokens of which request leave in which step."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvxfer.errors import printable
from kvxfer.integrations.vllm.params import Ticket, read_ticket
from kvxfer.integrations.vllm.step import Chunk, Step, Tables

log = logging.getLogger(__name__)


@dataclass
class _Send:
    request: Any
    ticket: Ticket
    upto: int = 0
    second: bool = False


class PrefillScheduler:
    """Streams each chunk as it is computed.

    Preemption takes the blocks away, which ends that attempt. The second starts only once the
    request has finished and cannot be preempted, so there is never a third.

    block_size: a multiple of every group's.
    hold_last: the last chunk waits for the request's end too, so that a preempted attempt cannot
        succeed in the time between the reuse of its blocks and our hearing of it.
    """

    def __init__(self, block_size: int, hold_last: bool = False) -> None:
        self._block_size = block_size
        self._hold_last = hold_last
        self._sends: dict[str, _Send] = {}
        self._names: set[str] = set()
        self._step = Step()

    def add(self, request: Any) -> bool:
        """Take a request with `do_remote_decode`. Returns whether its cache will be sent."""
        try:
            ticket = read_ticket(request)
            if ticket.name in self._names:
                raise ValueError(f"the transfer_id of {ticket.name} is in use")
        except ValueError as error:
            log.warning("request %s sends no cache: %s", printable(request.request_id), error)
            return False
        if not ticket.num_tokens:
            return False
        if request.skip_reading_external_kv:  # decode computes such a prompt itself
            self._step.withdrawn.append((request.request_id, ticket))
            return False
        self._sends[request.request_id] = _Send(request, ticket)
        self._names.add(ticket.name)
        return True

    def finish(self, request: Any, tables: Tables, completed: bool) -> bool:
        """Returns whether vLLM must keep the request's blocks until the workers report it."""
        name = request.request_id
        if (send := self._sends.pop(name, None)) is None:
            return False
        ticket = send.ticket
        self._names.remove(ticket.name)
        if not completed or request.num_computed_tokens < ticket.num_tokens:
            self._step.withdrawn.append((name, ticket))
            if not send.upto:
                return False
        elif send.upto < ticket.num_tokens:
            chunk = Chunk(name, ticket, tables, ticket.num_tokens, send.second, computed=True)
            self._step.chunks.append(chunk)
        self._step.held.append(name)
        return True

    def plan(
        self,
        scheduled: Mapping[str, int],
        preempted: Iterable[str],
        tables: Callable[[str], Tables],
    ) -> Step:
        """Return the next step, given how many tokens of each request it computes."""
        step, self._step = self._step, Step()
        for name in preempted:
            if (send := self._sends.get(name)) and send.upto:
                send.upto, send.second = 0, True
                step.preempted.append(name)
        for name, count in scheduled.items():
            if (send := self._sends.get(name)) is None or send.second:
                continue
            upto = self._sendable(send, send.request.num_computed_tokens + count)
            if upto > send.upto:
                send.upto = upto
                step.chunks.append(Chunk(name, send.ticket, tables(name), upto))
        return step

    def _sendable(self, send: _Send, computed: int) -> int:
        total = send.ticket.num_tokens
        if computed >= send.request.num_prompt_tokens and not self._hold_last:
            return total
        # Only whole blocks, which no later step writes.
        return min(computed, total - 1) // self._block_size * self._block_size
