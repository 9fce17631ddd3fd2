"""Where the ranks of one prefill wait for each other, so that they need no network of their own."""

from dataclasses import dataclass, field

from kvxfer import TransferError
from kvxfer.control.rpc import Call
from kvxfer.util import checks
from kvxfer.workload.messages import Gather


@dataclass
class _Job:
    size: int
    members: dict[int, str] = field(default_factory=dict)
    waiting: dict[int, Call[Gather]] = field(default_factory=dict)


class Rendezvous:
    """For one thread."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._abandoned: set[str] = set()

    def gather(self, call: Call[Gather]) -> None:
        name, size = call.request.job, call.request.size
        number = checks.integer("number", call.request.number, 0, size - 1)
        if call.peer in self._abandoned:
            raise _left()
        job = self._jobs.setdefault(name, _Job(size))
        if job.size != size or job.members.setdefault(number, call.peer) != call.peer:
            message = f"another prefill runs as job {name!r}: give each its own --master-port"
            raise TransferError("duplicate", message)
        job.waiting[number] = call
        if len(job.waiting) == size:
            waiting, job.waiting = job.waiting, {}
            values = [waiting[rank].request.value for rank in range(size)]
            for each in waiting.values():
                each.reply(values)

    def leave(self, peer: str) -> None:
        """End the job of a rank that has gone, and free its name for a new one."""
        for name, job in list(self._jobs.items()):
            if peer in job.members.values():
                del self._jobs[name]
                self._abandoned.update(job.members.values())
                for call in job.waiting.values():
                    call.fail(_left())
        self._abandoned.discard(peer)


def _left() -> TransferError:
    return TransferError("peer_lost", "another rank of this prefill has gone")
