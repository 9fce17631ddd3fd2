"""A fetcher's decisions: which requests wait for a peer's prefix, and which compute it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvxfer import Fetch, TransferError
from kvxfer.integrations.vllm.decode_scheduler import Blocks
from kvxfer.integrations.vllm.internals import is_loading
from kvxfer.integrations.vllm.params import asks, prefix_key
from kvxfer.integrations.vllm.step import PrefixEnd, PrefixLoad, PrefixMove, Step, Tables
from kvxfer.integrations.vllm.step_times import StepTimes
from kvxfer.protocol.contents import Contents

_PARTIAL = "a sliding window needs a holder whose block size is a multiple of this server's"


@dataclass
class _Wanted:
    request: Any
    fetch: Fetch
    model: Contents
    skip: int = 0
    # Once it loads.
    started: tuple[float, float] = (0, 0)
    unwanted: bool = False
    cancelled: bool = False
    error: TransferError | None = None
    partial: list[tuple[int, int]] = field(default_factory=list)


class PrefixFetcher:
    """vLLM never hears that a fetch has failed, so its policy for failed loads does not apply."""

    def __init__(self, blocks: Blocks, times: StepTimes) -> None:
        self._blocks, self._times = blocks, times
        # By vLLM's ids.
        self._waiting: dict[str, _Wanted] = {}
        self._loading: dict[str, _Wanted] = {}
        self._leaders: dict[bytes, Any] = {}  # the request that loads each prefix
        self._arrived: list[Any] = []  # requests whose blocks vLLM is yet to cache
        self._new: list[PrefixLoad] = []

    @property
    def loading(self) -> bool:
        return bool(self._loading)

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
        leader = self._leaders.get(fetch.name)
        return None if leader and is_loading(leader) else fetch.num_tokens - local_tokens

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

    def plan(self, step: Step) -> None:
        step.fetched, self._new = self._new, []
        if self._leaders:
            self._leaders = {name: r for name, r in self._leaders.items() if is_loading(r)}
            self._arrived = list(filter(is_loading, self._arrived))
        for wanted in self._loading.values():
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
        for request in filter(is_loading, self._arrived):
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
        fetch.finish(error, seconds=self._times.since(wanted.started))
        if usable:
            self._arrived.append(request)
        elif is_loading(request):
            self._blocks.requeue(request)
        if error and not wanted.unwanted:  # those behind it would each wait as long again
            for name in [n for n, other in self._waiting.items() if other.fetch.name == fetch.name]:
                self._drop(name)

    def _drop(self, name: str) -> None:
        if wanted := self._waiting.pop(name, None):
            wanted.fetch.finish()
