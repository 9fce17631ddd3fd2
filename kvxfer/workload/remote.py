"""A decode daemon, all its ranks, as its workload's client sees it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from kvxfer.control.remote import RemoteEndpoint
from kvxfer.daemon.ranks import Rank, rank_addresses, read_hosts
from kvxfer.errors import printable
from kvxfer.settings import EndpointSettings
from kvxfer.workload.messages import Check, Gather, Reserve, WorkloadRequest

_GRACE = 5  # seconds past decode's own deadline, so that its reason is the one reported


class RemoteDecode:
    """`to` is decode's address, or with commas that of the first rank on each of its hosts.

    A round is `reserve`, then sends to `addresses`, then `check`. Failures raise `TransferError`.
    """

    def __init__(self, to: str, settings: EndpointSettings) -> None:
        self._timeout = settings.timeout
        hosts = read_hosts(to)
        with ExitStack() as stack:
            first = stack.enter_context(_dial(hosts[0], settings))
            self.addresses = rank_addresses(hosts, first.spec.tp_size)
            self._ranks = [first]
            self._ranks += (
                stack.enter_context(_dial(each, settings)) for each in self.addresses[1:]
            )
            for number, remote in enumerate(self._ranks):
                if remote.spec.tp_rank != number:
                    raise ValueError(
                        f"--to: {self.addresses[number]} is decode's rank {remote.spec.tp_rank},"
                        f" not {number}"
                    )
            self._stack = stack.pop_all()
        self.spec, self.device = first.spec, first.device
        self.num_blocks: int = min(remote.num_blocks for remote in self._ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def reserve(self, ids: Sequence[str], num_tokens: int, pattern: str) -> None:
        """Have every rank allocate, poison and expect; wait while a pool is full."""
        # Every client takes the ranks in this order, so no two wait for each other.
        for rank in range(len(self._ranks)):
            self.call(Reserve(self._timeout, list(ids), num_tokens, pattern), rank)

    def check(self, seconds: float | None = None) -> str | None:
        """Have every rank check and free what it reserved. Return what is wrong, if anything."""
        found = [self.call(Check(self._timeout, seconds), n) for n in range(len(self._ranks))]
        return next((printable(wrong) for wrong in found if wrong), None)

    def gather(self, rank: Rank, value: Any) -> list[Any]:
        """Wait for all the ranks of this prefill, and return each one's value."""
        if rank.size == 1:
            return [value]
        # The others may wait here while rank 0 waits for blocks at each of decode's ranks.
        timeout = self._timeout * (len(self._ranks) + 1)
        return list(self.call(Gather(timeout, value, rank.job, rank.number, rank.size)))

    def call(self, request: WorkloadRequest, rank: int = 0) -> Any:
        return self._ranks[rank].call(request, request.timeout + _GRACE)


def _dial(address: str, settings: EndpointSettings) -> RemoteEndpoint:
    patience = settings.connect_timeout
    return RemoteEndpoint(address, settings.secret_file, patience, settings.peer_timeout)
