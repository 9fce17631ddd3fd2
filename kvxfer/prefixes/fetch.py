"""One prompt's fetch, from the choice of a peer until its outcome is counted."""

import itertools
import logging
import os
import time
import weakref
from dataclasses import dataclass, field

from kvxfer.control.reactor import Reactor
from kvxfer.errors import TransferError
from kvxfer.metrics import PrefixMetrics
from kvxfer.prefixes import messages
from kvxfer.prefixes.link import Link
from kvxfer.prefixes.names import PrefixNames
from kvxfer.prefixes.rates import ComputeRate
from kvxfer.util import checks
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_SETUP_SECONDS = 3.0
_ASSUMED_SECONDS_PER_TOKEN = 1e-4
_MOST_QUESTIONS = 4


@dataclass
class Fetcher:
    """What an engine's fetches share. Used under the lock."""

    reactor: Reactor
    metrics: PrefixMetrics
    timeout: float
    compute: ComputeRate = field(default_factory=ComputeRate)
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    _awaited: weakref.WeakValueDictionary[tuple[Link, int], "Fetch"] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def rank(self, offers: dict[Link, int], have: int) -> tuple[list[Link], str]:
        """Return the peers that are worth a fetch, the best first, and the outcome if none is."""
        now, rate = time.monotonic(), self.compute.seconds_per_token
        held = {link: length - have for link, length in offers.items() if length > have}
        costs = {
            link: link.times.at_least(gain, now)
            for link, gain in held.items()
            if link.usable and not link.silent and now >= link.times.rests_until
        }
        worth = [link for link in costs if rate is None or costs[link] < rate * held[link]]
        # By chance among equals, so that a popular prefix is not served by one holder alone.
        worth.sort(key=lambda link: (-held[link], not link.times.tried, os.urandom(4)))
        return worth, "computing_quicker" if costs else "holder_unusable" if held else "not_held"

    def request(self, fetch: "Fetch", link: Link, request: messages.Request) -> None:
        self._awaited[link, (number := next(self._numbers))] = fetch
        link.send(request, number)

    def answered(self, link: Link, number: int, tokens: int) -> None:
        if fetch := self._awaited.pop((link, number), None):
            fetch._answers[link] = tokens  # noqa: SLF001


class Fetch:
    """A prefix that a peer offers, and that is worth fetching. `PrefixSharing.find` returns it.

    Allocate its blocks and call `start`. Then `expect` it on every rank, with this `id`,
    `num_tokens`, `source` and `timeout`, and with `name` as the tag. Call `finish` in any case.
    If the transfer fails, compute the prompt.
    """

    def __init__(
        self, fetcher: Fetcher, names: PrefixNames, have: int, offers: dict[Link, int], ask: bool
    ) -> None:
        self.id = messages.ID_PREFIX + os.urandom(12).hex()
        """The transfer's id."""
        self.name = b""
        """The prefix's name."""
        self.num_tokens = 0
        """The prefix's length."""
        self.source: list[str] = []
        """The addresses of the holder's ranks."""
        self.timeout = 0.0
        """The seconds that the transfer may take. `start` sets it."""
        self._fetcher, self._names, self._have = fetcher, names, have
        self._link: Link | None = None
        self._asked = dict(itertools.islice(offers.items(), _MOST_QUESTIONS)) if ask else {}
        self._answers: dict[Link, int] = {}
        self._since = time.monotonic()
        self._started = self._finished = self._is_first = False
        for link, length in self._asked.items():
            fetcher.request(
                self, link, messages.Request(names.name(length), length, fetcher.timeout)
            )
        if not ask:
            self._choose(*next(iter(offers.items())))

    @property
    def pending(self) -> bool:
        """After `find(confirm=True)`: whether the holders' answers are still awaited.

        Read the other fields once it is false. `num_tokens` is then 0 if there is nothing to fetch.
        """
        with self._fetcher.reactor:
            if not self._asked:
                return False
            now, fetcher, asked = time.monotonic(), self._fetcher, self._asked
            offers = {link: min(length, asked[link]) for link, length in self._answers.items()}
            worth, outcome = fetcher.rank(offers, self._have)
            best = offers[worth[0]] if worth else 0
            late = [link for link in asked if link not in offers and asked[link] > best]
            if now < self._since + fetcher.timeout and not all(link.silent for link in late):
                return True
            for link in late:
                link.times.failed(now)
            self._asked, self._answers = {}, {}
            if worth:
                self._choose(worth[0], best)
            else:
                self._count("failed" if late else outcome)
            return False

    @property
    def hopeless(self) -> bool:
        """Whether the holder has refused or fallen silent. If so, cancel the transfer."""
        link = self._link
        return link is None or self._refused(link) or link.silent

    def start(self, skip_tokens: int) -> None:
        """Ask the holder to send it. The first `skip_tokens` tokens are here already."""
        fetcher, link = self._fetcher, self._link
        if link is None or self._started or self._finished:
            raise ValueError("a fetch starts once, and only if it has tokens to fetch")
        self._have = checks.integer("skip_tokens", skip_tokens, 0, self.num_tokens - 1)
        with fetcher.reactor:
            self._started, self._since = True, time.monotonic()
            self._is_first = not link.times.tried
            rate = fetcher.compute.seconds_per_token or _ASSUMED_SECONDS_PER_TOKEN
            self.timeout = fetcher.timeout + rate * (self.num_tokens - self._have)
            self.timeout += _SETUP_SECONDS * self._is_first
            request = messages.Request(
                self.name, self.num_tokens, self.timeout, self.id, self._have
            )
            fetcher.request(self, link, request)

    def finish(self, error: TransferError | None = None, *, seconds: float | None = None) -> None:
        """Say how it ended, or before `start` that it is not needed. Only the first call counts.

        error: the transfer's, on any rank. A holder that has failed is left alone for a while.
        seconds: what the fetch has cost, if that is less than the time since `start`.
        """
        if error is not None:
            checks.instance("error", error, TransferError)
        if seconds is not None and seconds != 0:
            seconds = checks.seconds("seconds", seconds)
        with self._fetcher.reactor:
            link, now, tokens = self._link, time.monotonic(), self.num_tokens - self._have
            if self._finished or not (link and self._started):
                return self._count("holder_unusable" if link and link.silent else "unneeded")
            if error is None:
                link.times.tried = True
                self._fetcher.metrics.tokens.labels("fetched").inc(tokens)
                if not self._is_first:
                    taken = now - self._since if seconds is None else seconds
                    link.times.succeeded(tokens, taken, now)
                return self._count("fetched")
            if self._refused(link) or error.reason in ("rejected", "limit"):
                return self._count("refused")
            if error.reason == "cancelled" and not link.silent:
                return self._count("unneeded")
            link.times.tried = True
            link.times.failed(now, for_good=not (error.retryable or link.silent))
            address = link.connection.address
            log.warning(
                "a prefix did not come from %s: %s", address, error, extra={"peer": address}
            )
            return self._count("failed")

    def _refused(self, link: Link) -> bool:
        return self._answers.get(link, self.num_tokens) != self.num_tokens

    def _choose(self, link: Link, length: int) -> None:
        self._link, self.num_tokens, self.source = link, length, list(link.about.workers)
        self.name = self._names.name(length)

    def _count(self, outcome: str) -> None:
        if not self._finished:
            self._finished = True
            self._fetcher.metrics.lookups.labels(outcome).inc()
