"""Where the ranks of one prefill wait for each other, so that they need no network of their own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from kvxfer import TransferError

Answer = Callable[[Any], None]


@dataclass
class _Job:
    size: int
    members: dict[int, Hashable] = field(default_factory=dict)
    waiting: dict[int, tuple[Any, Answer]] = field(default_factory=dict)


class Rendezvous:
    """For one thread. An answer is the list of every rank's value, or a `TransferError`."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._abandoned: set[Hashable] = set()

    def gather(
        self, peer: Hashable, name: str, number: int, size: int, value: Any, answer: Answer
    ) -> None:
        if peer in self._abandoned:
            return answer(_left())
        job = self._jobs.setdefault(name, _Job(size))
        if job.size != size or job.members.setdefault(number, peer) != peer:
            message = f"another prefill runs as job {name!r}: give each its own --master-port"
            return answer(TransferError("duplicate", message))
        job.waiting[number] = value, answer
        if len(job.waiting) == size:
            waiting, job.waiting = job.waiting, {}
            values = [waiting[rank][0] for rank in range(size)]
            for _, each in waiting.values():
                each(values)

    def leave(self, peer: Hashable) -> None:
        """End the job of a rank that has gone, and free its name for a new one."""
        for name, job in list(self._jobs.items()):
            if peer in job.members.values():
                del self._jobs[name]
                self._abandoned.update(job.members.values())
                for _, answer in job.waiting.values():
                    answer(_left())
        self._abandoned.discard(peer)


def _left() -> TransferError:
    return TransferError("peer_lost", "another rank of this prefill has gone")
