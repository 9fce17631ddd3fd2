"""A peer's request for a prefix, as its holder sees it."""

import time

from kvxfer.control.reactor import Reactor
from kvxfer.errors import TransferError
from kvxfer.metrics import PrefixMetrics
from kvxfer.prefixes import messages
from kvxfer.prefixes.link import Link
from kvxfer.util import checks

_LONGEST_SECONDS = 30.0  # that a peer can keep blocks pinned
_OUTCOMES = {"limit": "busy", "cancelled": "cancelled"}


class Ask:
    """A peer wants a prefix. `PrefixSharing.asks` returns it. Call `answer` or `refuse`, once."""

    def __init__(
        self,
        reactor: Reactor,
        metrics: PrefixMetrics,
        link: Link,
        number: int,
        request: messages.Request,
    ) -> None:
        self.id = request.id
        """The transfer's id. It is None if the peer only wants to know how much is held."""
        self.name = request.name
        """The prefix's name, which is also the transfer's tag."""
        self.num_tokens = request.tokens
        """The prefix's length."""
        self._reactor, self._metrics, self._link, self._number = reactor, metrics, link, number
        self._moved = max(request.tokens - request.skip, 0)
        self._deadline = time.monotonic() + min(request.seconds, _LONGEST_SECONDS)
        self._answered = self._pinned = False

    @property
    def timeout(self) -> float:
        """The seconds that are left for the transfer."""
        return max(self._deadline - time.monotonic(), 0.001)

    def answer(self, held: int) -> bool:
        """Say how many of the prefix's first tokens the cache can serve. Return whether to send.

        If so, pin its blocks and `send` it on every rank, with this `id`, `num_tokens` and
        `timeout`, with `name` as the tag, and with the priority `-2**63`. Every layer is `ready`
        at once. When the transfers are done, unpin the blocks and call `finish`.
        """
        self._reply(held := checks.integer("held", held, 0, self.num_tokens))
        if self.id and held == self.num_tokens:
            self._pinned = True
            self._metrics.pinned.inc(held)
        elif self.id:
            self._metrics.asks.labels("evicted").inc()
        return self._pinned

    def refuse(self) -> None:
        """Turn it down, as the engine cannot spare the blocks or the time."""
        self._reply(0)
        if self.id:
            self._metrics.asks.labels("busy").inc()

    def finish(self, error: TransferError | None = None) -> None:
        """Say how the transfer ended. `error` is that of any rank."""
        if error is not None:
            checks.instance("error", error, TransferError)
        if self._pinned:
            self._pinned = False
            self._metrics.pinned.dec(self.num_tokens)
            self._metrics.tokens.labels("served").inc(0 if error else self._moved)
            outcome = _OUTCOMES.get(error.reason, "failed") if error else "served"
            self._metrics.asks.labels(outcome).inc()

    @property
    def _is_wanted(self) -> bool:
        return self._link.connection.is_open and time.monotonic() < self._deadline

    def _reply(self, tokens: int) -> None:
        with self._reactor:
            if self._answered:
                raise ValueError("an ask is answered once")
            self._answered = True
            self._link.send(messages.Answer(tokens), self._number)
