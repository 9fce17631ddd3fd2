"""A fetcher's decisions: which requests wait for a peer's prefix, and which compute it."""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvxfer import Fetch, TransferError
from kvxfer.integrations.vllm.decode_scheduler import Blocks
from kvxfer.integrations.vllm.internals import is_loading
from kvxfer.integrations.vllm.params import asks, prefix_key
from kvxfer.integrations.vllm.step import PrefixEnd, PrefixLoad, PrefixMove, Step, Tables
from kvxfer.integrations.vllm.step_times import StepTimes
from kvxfer.protocol.contents import Contents

log = logging.getLogger(__name__)
_PARTIAL = "a sliding window needs a holder whose block size is a multiple of this server's"


class Host(Blocks, Protocol):
    def release(self, request: Any) -> None: ...


@dataclass
class _Wanted:
    request: Any
    fetch: Fetch
    model: Contents
    skip: int = 0
    leader: Any = None
    """A request that was loading the same prefix, which may then be in the prefix cache."""
    # Once it loads.
    started: tuple[float, float] = (0, 0)
    unwanted: bool = False
    cancelled: bool = False
    error: TransferError | None = None
    partial: list[tuple[int, int]] = field(default_factory=list)


class PrefixFetcher:
    """vLLM never hears that a fetch has failed, so its policy for failed loads does not apply."""

    def __init__(self, blocks: Host, times: StepTimes) -> None:
        self._blocks, self._times = blocks, times
        # By vLLM's ids.
        self._waiting: dict[str, _Wanted] = {}
        self._loading: dict[str, _Wanted] = {}
        self._leaders: dict[bytes, Any] = {}  # the request that loads each prefix
        self._ended: list[Any] = []  # requests whose blocks vLLM is yet to cache or to free
        self._new: list[PrefixLoad] = []

    @property
    def loading(self) -> bool:
        return bool(self._loading)

    @property
    def has_blocks(self) -> bool:
        return bool(self._loading) or any(map(is_loading, self._ended))

    def add(self, request: Any, fetch: Fetch, model: Contents) -> None:
        self._waiting[request.request_id] = _Wanted(request, fetch, model)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """Return how many tokens will be loaded after the local ones, or None to be asked again."""
        if (wanted := self._waiting.get(request.request_id)) is None:
            return 0
        fetch, wanted.skip = wanted.fetch, local_tokens
        if fetch.pending:
            return None
        if fetch.num_tokens <= local_tokens or fetch.hopeless:
            self._drop(request.request_id)
            return 0
        wanted.leader = wanted.leader or self._leaders.get(fetch.name)
        if wanted.leader and is_loading(wanted.leader):
            return None
        return fetch.num_tokens - local_tokens

    def start(self, request: Any, tables: Callable[[], Tables], num_tokens: int) -> None:
        """The request has its blocks, and waits for `num_tokens` tokens from us."""
        name = request.request_id
        if not num_tokens or name not in self._waiting:
            return self._drop(name)
        self._loading[name] = wanted = self._waiting.pop(name)
        fetch, wanted.started, sources = wanted.fetch, self._times.mark(), []
        if wanted.skip + num_tokens == fetch.num_tokens:  # or else vLLM wants only a part
            fetch.start(wanted.skip)
            sources, self._leaders[fetch.name] = fetch.source, request
        key = prefix_key(fetch.id, fetch.name, fetch.num_tokens, wanted.model, request.lora_request)
        move = PrefixMove(key, tables(), fetch.timeout)
        return self._new.append(PrefixLoad(name, move, wanted.skip, sources))

    def plan(self, step: Step, frozen: bool) -> None:
        """`frozen`: vLLM schedules nothing, and may want all its blocks back to clear them."""
        step.fetched, self._new = self._new, []
        self._leaders = {name: r for name, r in self._leaders.items() if is_loading(r)}
        self._ended = list(filter(is_loading, self._ended))
        while frozen and self._ended:
            self._blocks.release(self._ended.pop())
        for wanted in self._loading.values():
            wanted.unwanted |= frozen
            if not wanted.cancelled and (wanted.unwanted or wanted.error or wanted.fetch.hopeless):
                wanted.cancelled = True
                step.abandoned.append(wanted.fetch.id)

    def update(self, ends: Iterable[PrefixEnd], loaded: Collection[str]) -> None:
        """Take what the workers say. The loads in `loaded` have ended at all, well or not."""
        for end in ends:
            if wanted := self._loading.get(end.request or ""):
                wanted.error = wanted.error or end.error
                wanted.partial += end.partial
        for name in loaded:
            if wanted := self._loading.pop(name, None):
                self._load_ended(wanted)

    def finish(self, name: str) -> None:
        """A request has ended, perhaps before its load."""
        self._drop(name)
        if wanted := self._loading.get(name):
            wanted.unwanted = True

    def model_changed(self, concerns: Callable[[Any], bool]) -> None:
        """What was asked for under the old model must not enter the new one's prefix cache."""
        for name in list(self._waiting):
            self._drop(name)
        for wanted in self._loading.values():
            wanted.unwanted |= concerns(wanted.request)
        for request in filter(is_loading, self._ended):
            if concerns(request):
                self._blocks.requeue(request)

    def _load_ended(self, wanted: _Wanted) -> None:
        request, fetch, error = wanted.request, wanted.fetch, wanted.error
        usable = not (error or wanted.unwanted)
        # Prefill would pass the rows that a partly loaded block lacks on to decode.
        if (usable and wanted.partial) and (
            asks(request, "do_remote_decode")
            or not all(self._blocks.keep_uncached(request, *block) for block in wanted.partial)
        ):
            usable, error = False, TransferError("mismatch", _PARTIAL)
        elif error and error.reason == "mismatch" and request.lora_request:
            log.warning("a prefix did not come: %s", error)
            error = TransferError("rejected", error.message)  # the holder's others may be right
        fetch.finish(error, seconds=self._times.since(wanted.started))
        self._ended.append(request)
        if is_loading(request) and not usable:
            self._blocks.requeue(request)
        if error and not wanted.unwanted:  # those behind it would each wait as long again
            for name in [n for n, other in self._waiting.items() if other.fetch.name == fetch.name]:
                self._drop(name)

    def _drop(self, name: str) -> None:
        if wanted := self._waiting.pop(name, None):
            wanted.fetch.finish()
