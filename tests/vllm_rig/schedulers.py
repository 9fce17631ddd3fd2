"""vLLM's schedulers, but while the file $STALL_FILE exists no request gets past its first step.

The engine keeps stepping, so it still takes aborts and calls its connector.
"""

import os
import time

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

import kvxfer


class Stalling(Scheduler):
    def schedule(self, *args, **kwargs):
        if os.path.exists(os.environ["STALL_FILE"]):
            for request in self.running:
                request.next_decode_eligible_step = self.current_step + 2  # after this step
        return super().schedule(*args, **kwargs)


class Slow(Stalling):
    """A token takes a millisecond more, as in a model whose prefixes are worth fetching."""

    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        time.sleep(output.total_num_scheduled_tokens / 1000)
        return output


class Fetching(Stalling):
    """It never learns how quickly it computes, so what it fetches does not depend on the load."""

    def __init__(self, *args, **kwargs):
        kvxfer.PrefixSharing.computed = lambda *_: None
        super().__init__(*args, **kwargs)


class AsyncStalling(Stalling, AsyncScheduler):
    pass


class AsyncFetching(Fetching, AsyncScheduler):
    pass
