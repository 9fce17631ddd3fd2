"""What a prefill's workload asks of its decode."""

from typing import Annotated, Any

from msgspec import Meta

from kvxfer.cache.spec import MAX_HEADS
from kvxfer.control.rpc import Request

Positive = Annotated[int, Meta(ge=1)]


class WorkloadRequest(Request):
    timeout: float
    """The seconds that decode may wait on the caller's behalf."""

    @staticmethod
    def read_reply(body: Any, address: str) -> Any:
        return Request.read_reply(body, f"decode at {address}")


class Reserve(WorkloadRequest):
    """Allocate and poison blocks for each id, and expect it."""

    ids: list[str]
    num_tokens: Positive
    pattern: str


class Check(WorkloadRequest):
    """Check and free what was reserved. The result says what is wrong, if anything."""

    seconds: float | None
    """How long the round took, if it counts towards decode's report."""


class Abandon(WorkloadRequest):
    """Cancel what was reserved, and once that is done poison its blocks, as their next owner."""


class CheckPoison(WorkloadRequest):
    """After `Abandon`: free the blocks. The result says what has overwritten the poison, if any."""


class Prompt(WorkloadRequest):
    """Expect a prompt's cache. The result is how many of its tokens are there already."""

    id: str
    tokens: Annotated[list[int], Meta(min_length=1)]
    max_new_tokens: Positive
    pattern: str


class Generate(WorkloadRequest):
    """Check and continue the prompt. The result is a map of `token_ids` and `wrong`."""

    first_token: int
    digest: str
    seconds: float | None


class Gather(WorkloadRequest):
    """Wait for all `size` ranks of a prefill. The result lists each one's value."""

    value: Any
    job: str
    number: int
    size: Annotated[int, Meta(ge=1, le=MAX_HEADS)]
