"""A decode daemon, all its ranks, as its workload's client sees it."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from kvxfer import TransferError
from kvxfer.control.remote import Caller
from kvxfer.daemon.ranks import Rank, rank_addresses, read_hosts
from kvxfer.errors import REASONS, printable
from kvxfer.settings import EndpointSettings

log = logging.getLogger(__name__)
_GRACE = 5  # seconds past decode's own deadline, so that its reason is the one reported
_RETRY_SECONDS = 1


class RemoteDecode:
    """`to` is decode's address, or with commas that of the first rank on each of its hosts.

    A round is `reserve`, then sends to `addresses`, then `check`. Failures raise `TransferError`.
    """

    def __init__(self, to: str, link: EndpointSettings) -> None:
        self._timeout = link.timeout
        hosts = read_hosts(to)
        with ExitStack() as stack:
            first = stack.enter_context(_dial(hosts[0], link))
            self.addresses = rank_addresses(hosts, first.spec.tp_size)
            self._callers = [first]
            self._callers += (stack.enter_context(_dial(each, link)) for each in self.addresses[1:])
            for number, caller in enumerate(self._callers):
                if caller.spec.tp_rank != number:
                    raise ValueError(
                        f"--to: {self.addresses[number]} is decode's rank {caller.spec.tp_rank},"
                        f" not {number}"
                    )
            self._stack = stack.pop_all()
        self.spec, self.device = first.spec, first.device
        self.num_blocks: int = min(caller.num_blocks for caller in self._callers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def reserve(self, ids: Sequence[str], num_tokens: int, pattern: str) -> None:
        """Have every rank allocate, poison and expect; wait while a pool is full."""
        # Every client takes the ranks in this order, so no two wait for each other.
        for rank in range(len(self._callers)):
            self.call("reserve", rank, ids=list(ids), num_tokens=num_tokens, pattern=pattern)

    def check(self, seconds: float | None = None) -> str | None:
        """Have every rank check and free what it reserved. Return what is wrong, if anything.

        `seconds` is how long the round took, if it counts towards decode's report.
        """
        found = [self.call("check", rank, seconds=seconds) for rank in range(len(self._callers))]
        return next((printable(wrong) for wrong in found if wrong), None)

    def gather(self, rank: Rank, value: Any) -> list[Any]:
        """Wait for all the ranks of this prefill, and return each one's value."""
        if rank.size == 1:
            return [value]
        # The others may wait here while rank 0 waits for blocks at each of decode's ranks.
        timeout = self._timeout * (len(self._callers) + 1)
        member: dict[str, Any] = {"job": rank.job, "number": rank.number, "size": rank.size}
        return list(self.call("gather", timeout=timeout, value=value, **member))

    def call(self, op: str, rank: int = 0, timeout: float | None = None, **body: Any) -> Any:
        timeout = timeout or self._timeout
        reply = self._callers[rank].call({"op": op, "timeout": timeout} | body, timeout + _GRACE)
        if reason := reply.get("error"):
            message = f"decode at {self.addresses[rank]}: {printable(reply.get('message'))}"
            raise TransferError(reason if reason in REASONS else "protocol", message)
        return reply["result"]


def _dial(address: str, link: EndpointSettings) -> Caller:
    """Wait for the name too: in Kubernetes and Compose it resolves only once decode is up."""
    patience, logged = link.connect_timeout, ""
    deadline = time.monotonic() + patience
    while True:
        try:
            return Caller(address, link.secret_file, patience, link.peer_timeout)
        except TransferError as error:
            patience = round(deadline - time.monotonic() - _RETRY_SECONDS)
            if error.reason != "peer_lost" or patience <= 0:
                raise
            if logged != error.message:
                logged = error.message
                log.info("%s; trying again", logged)
        time.sleep(_RETRY_SECONDS)
