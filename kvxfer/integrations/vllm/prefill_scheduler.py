"""Prefill's decisions: which tokens of which request leave in which step."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kvxfer.errors import printable
from kvxfer.integrations.vllm import params
from kvxfer.integrations.vllm.held import HeldCaches
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.prompts import Prompt
from kvxfer.integrations.vllm.step import Chunk, Report, Step, Tables
from kvxfer.protocol.contents import Contents
from kvxfer.util.limits import REMEMBERED

log = logging.getLogger(__name__)


@dataclass
class _Send:
    request: Any
    transfer_id: str
    key: TransferKey
    prompt: Future[Prompt]
    priority: int
    upto: int = 0
    second: bool = False
    withdrawn: bool = False


class PrefillScheduler:
    """Streams each chunk as it is computed.

    Preemption takes the blocks away, which ends that attempt. The second starts only once the
    request has finished and cannot be preempted, so there is never a third.

    block_size: a multiple of the tokens in every group's blocks, over all ranks.
    hold_last: the last chunk waits for the request's end too, so that a preempted attempt cannot
        succeed in the time between the reuse of its blocks and our hearing of it.
    by_priority: vLLM schedules by its requests' priorities, so their caches move by them too.
    held_back: how many of a prompt's last tokens decode computes itself.
    """

    def __init__(
        self,
        block_size: int,
        held: HeldCaches,
        describe: Callable[[Any], Future[Prompt]],
        hold_last: bool = False,
        by_priority: bool = False,
        held_back: int = 1,
    ) -> None:
        self._block_size, self._held, self._describe = block_size, held, describe
        self._hold_last, self._by_priority, self._held_back = hold_last, by_priority, held_back
        self._sends: dict[str, _Send] = {}
        self._names: set[str] = set()
        # For each header: how often it has come before, and the keys of its latest coming.
        self._headers: OrderedDict[str, tuple[int, list[str]]] = OrderedDict()
        self._step = Step()

    def add(self, request: Any) -> bool:
        """Take a request with `do_remote_decode`. Returns whether its cache will be sent."""
        name = request.request_id
        try:
            transfer_id = params.given_transfer_id(request) or self._own_transfer_id(request)
            key = params.read_key(request, transfer_id, self._held_back)
            if key.name in self._names:
                raise ValueError(f"the transfer_id of {key.name} is in use")
        except ValueError as error:
            log.warning("request %s sends no cache: %s", printable(name), error)
            return False
        priority = params.read_priority(request) if self._by_priority else 0
        send = _Send(request, transfer_id, key, self._describe(request), priority)
        self._sends[name] = send
        self._names.add(key.name)
        if not key.num_tokens or request.skip_reading_external_kv:
            self._withdraw(send)  # decode computes such a prompt itself
        else:
            self._step.arrived.append((name, key))
        return not send.withdrawn

    def admit(self, request: Any, model: Contents | None) -> bool:
        """Return whether a request may be computed now, by a model with these contents."""
        if (send := self._sends.get(request.request_id)) is None or send.withdrawn:
            return True
        if model is None or not send.prompt.done():
            return False
        send.key = send.prompt.result().complete(send.key, model)
        return True

    def model_changed(self, concerns: Callable[[Any], bool]) -> None:
        """A cache that two models would have made is of use to neither."""
        for send in self._sends.values():
            if send.request.num_computed_tokens and concerns(send.request):
                self._withdraw(send)

    def answer(self, request: Any, prefill: params.Prefill, tp_size: int) -> dict[str, Any] | None:
        """What a router is told of a request that is about to `finish`."""
        if (send := self._sends.get(request.request_id)) is None:
            return None
        answer = params.answer(request, send.transfer_id, prefill, tp_size)
        if send.prompt.done() and (media := send.prompt.result().media):
            answer["remote_media"] = media
        return answer

    def finish(self, request: Any, tables: Tables, completed: bool) -> bool:
        """Returns whether vLLM must keep the request's blocks until the workers report it."""
        name = request.request_id
        if (send := self._sends.pop(name, None)) is None:
            return False
        key = send.key
        self._names.remove(key.name)
        if send.withdrawn or not completed or request.num_computed_tokens < key.num_tokens:
            self._withdraw(send)
            if not send.upto:
                return False
        elif send.upto < key.num_tokens:
            chunk = Chunk(
                name,
                key,
                tables,
                key.num_tokens,
                send.second,
                computed=True,
                priority=send.priority,
            )
            self._step.chunks.append(chunk)
        self._step.held.append(name)
        self._held.add(name, sum(len(table) - table.count(0) for table in tables))
        return True

    def update(self, report: Report, sent: Iterable[str]) -> None:
        """Take what the workers say. The blocks of the requests in `sent` are free."""
        self._held.claimed(report.claimed)
        self._held.remove([*report.refused, *sent])
        self._step.evicted += report.refused

    def plan(
        self,
        scheduled: Mapping[str, int],
        preempted: Iterable[str],
        tables: Callable[[str], Tables],
        short: bool = False,
        stuck: bool = False,
    ) -> Step:
        """Return the next step, given how many tokens of each request it computes.

        `short` and `stuck` are as for `HeldCaches.evict`.
        """
        step, self._step = self._step, Step()
        step.evicted += self._held.evict(short, stuck)
        for name in preempted:
            if (send := self._sends.get(name)) and send.upto:
                send.upto, send.second = 0, True
                step.preempted.append(name)
        for name, count in scheduled.items():
            if (send := self._sends.get(name)) is None or send.second or send.withdrawn:
                continue
            upto = self._sendable(send, send.request.num_computed_tokens + count)
            if upto > send.upto:
                send.upto = upto
                step.chunks.append(
                    Chunk(name, send.key, tables(name), upto, priority=send.priority)
                )
        return step

    def _own_transfer_id(self, request: Any) -> str:
        """The one that decode works out from X-Request-Id, unless clients repeat that header.

        Only routers that pass a client's header on allow that, and those relay our answer.
        """
        transfer_id = params.transfer_id_of(params.header_of(request))
        name = params.read_key(request, transfer_id).name
        repeats, names = self._headers.pop(transfer_id, (0, []))
        if name in names:
            repeats, names = repeats + 1, []
        self._headers[transfer_id] = repeats, [*names, name]
        if len(self._headers) > REMEMBERED:
            self._headers.popitem(last=False)
        return f"{transfer_id}+{repeats}" if repeats else transfer_id

    def _withdraw(self, send: _Send) -> None:
        if not send.withdrawn:
            send.withdrawn = True
            self._step.withdrawn.append((send.request.request_id, send.key))

    def _sendable(self, send: _Send, computed: int) -> int:
        total = send.key.num_tokens
        if computed >= send.request.num_prompt_tokens and not self._hold_last:
            return total
        # Only whole blocks, which no later step writes.
        return min(computed, total - 1) // self._block_size * self._block_size
