"""What we need of vLLM that its connector interface does not give.

A connector is told nothing of pauses, of new weights, or of the worker that it runs in. All our
reaching past that interface starts here.
"""

import functools
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from kvxfer.errors import SetupError, printable

log = logging.getLogger(__name__)
_STORE_NEEDS_WHOLE_BLOCKS = (
    "decode computes request %s itself: beside another connector, a sliding window needs a "
    "current kvxfer at prefill, with a block size that is a multiple of decode's"
)


def calling(kind: str) -> Any:
    """The nearest object of a vLLM class of this name that has called us, or None."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if any(base.__name__ == kind for base in type(caller).__mro__):
            return caller
    return None


def require(kind: str) -> Any:
    if (found := calling(kind)) is None:
        raise SetupError(f"KvxferConnector does not fit this vLLM: it finds no {kind}")
    return found


def watch(owner: Any, method: str, callback: Callable[..., None]) -> None:
    """After each call of one object's method that returns, pass its arguments to `callback`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    setattr(owner, method, watched)


def is_loading(request: Any) -> bool:
    """This lasts until vLLM has put the request's blocks into its prefix cache."""
    return bool(request.status.name == "WAITING_FOR_REMOTE_KVS")


class Engine:
    """The engine that is making the calling scheduler."""

    def __init__(self, connector: Any, kv_cache_manager: Any) -> None:
        self.core = require("EngineCore")
        self._scheduler = require("SchedulerInterface")
        self.manager = kv_cache_manager
        self._beside_others = self._scheduler.connector is not connector

    @property
    def paused(self) -> bool:
        return bool(self._scheduler.pause_state.name != "UNPAUSED")

    @property
    def frozen(self) -> bool:
        """Whether it is paused with its requests kept, so that not even a loaded one runs."""
        return bool(self._scheduler.pause_state.name == "PAUSED_ALL")

    @property
    def requests(self) -> Mapping[str, Any]:
        return self._scheduler.requests  # type: ignore[no-any-return]

    @property
    def resting(self) -> bool:
        """Whether it is paused, asleep or shutting down, and so takes on nothing for its peers."""
        state = getattr(self.core, "shutdown_state", None)
        return self.paused or (state is not None and state.name != "RUNNING")

    @property
    def block_size(self) -> int:
        """The tokens that are whole blocks in every cache group."""
        return int(self._scheduler.block_size)

    @property
    def has_requests(self) -> bool:
        return bool(self._scheduler.has_unfinished_requests())

    def wake(self) -> None:
        """From any thread: have an idle engine look whether a connector has work.

        One in a program's own process has no loop, and steps only when the program calls it.
        """
        from vllm.v1.engine import EngineCoreRequestType

        if queue := getattr(self.core, "input_queue", None):
            queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def around_steps(self, before: Callable[[], None], after: Callable[..., None]) -> None:
        """Call `before` as vLLM begins to schedule a step, and `after` with it once it has run."""
        watch(self.manager, "new_step_starts", before)
        watch(self._scheduler, "update_from_output", after)

    @property
    def has_loaded_waiting(self) -> bool:
        """Whether a request has its cache, from any connector, and still does not run."""
        return not all(map(is_loading, self._scheduler.kv_holding_waiting))

    def requeue(self, request: Any) -> None:
        """Take back the blocks of a load that has ended or is about to, as if it had not begun.

        This is what vLLM does after a failed load if its policy is to recompute.
        """
        request.num_computed_tokens = 0
        self._scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def release(self, request: Any) -> None:
        """As `requeue`, for a load that has ended. The blocks are free at once."""
        self.requeue(request)
        self.manager.free(request)

    def set_aside(self, request: Any) -> bool:
        """Return whether a request has just lost its load, and is to be passed over once.

        vLLM keeps room for such a request, and keeps it ahead of the loads that hold blocks. If it
        does not fit, those can then never run and free theirs. Passed over, it queues as others do.
        """
        parked = request in self._scheduler._parked_reservations  # noqa: SLF001
        self._scheduler._unreserve_parked(request)  # noqa: SLF001
        return parked

    def fail(self, request: Any) -> None:
        """End a request with an error after this step, as vLLM does one that lacks its media."""
        self._scheduler.encoder_cache_mismatch_reqs.add(request.request_id)

    def keep_uncached(self, request: Any, table: int, index: int) -> bool:
        """Keep a loading request's blocks, up to this entry of a table, out of the prefix cache.

        Returns False if that is not enough, as a store beside us would still save them.
        """
        if self._beside_others:
            log.warning(_STORE_NEEDS_WHOLE_BLOCKS, printable(request.request_id))
            return False
        cached = self.manager.coordinator.single_type_managers[table].num_cached_block
        cached[request.request_id] = max(cached.get(request.request_id, 0), index + 1)
        return True

    def forget_prefixes(self) -> None:
        """Unlike vLLM's own reset, this works while blocks are in use."""
        self.manager.evict_blocks(set(range(self.manager.block_pool.num_gpu_blocks)))
