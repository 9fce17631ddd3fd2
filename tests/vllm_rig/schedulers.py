"""vLLM's schedulers, but while the file $STALL_FILE exists no request gets past its first step.

The engine keeps stepping, so it still takes aborts and calls its connector.
"""

import os

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class Stalling(Scheduler):
    def schedule(self, *args, **kwargs):
        if os.path.exists(os.environ["STALL_FILE"]):
            for request in self.running:
                request.next_decode_eligible_step = self.current_step + 2  # after this step
        return super().schedule(*args, **kwargs)


class AsyncStalling(Stalling, AsyncScheduler):
    pass
