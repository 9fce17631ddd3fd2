"""An engine's part in sharing prefixes: what it offers, what it finds, and what it is asked for."""

import atexit
import logging
import os
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self

from prometheus_client import CollectorRegistry

from kvxfer.api.view import secret_from
from kvxfer.control import auth
from kvxfer.control.address import advertised, format_address, is_ip, is_loopback, parse_address
from kvxfer.control.auth import Secret
from kvxfer.endpoint.arguments import read_addresses
from kvxfer.endpoint.local import listening_place
from kvxfer.endpoint.opening import opened
from kvxfer.metrics import Metrics
from kvxfer.prefixes import messages
from kvxfer.prefixes.ask import Ask
from kvxfer.prefixes.fetch import Fetch, Fetcher
from kvxfer.prefixes.fleet import Fleet, Place
from kvxfer.prefixes.link import Link
from kvxfer.prefixes.names import NAME_BYTES, PrefixNames
from kvxfer.protocol.contents import Contents
from kvxfer.settings import Network
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS, REMEMBERED
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_MOST_ASKS = 1024


class PrefixSharing:
    """Links an engine's prefix cache with those of other engines. Its scheduler makes one.

    Each engine tells its peers the names of what it holds, so a look-up asks nobody. The caches
    move between the ranks' `Duplex` endpoints. It is thread-safe, and only `close` blocks. The
    arguments that are not listed here, and the errors, are as for `Sender`.

    workers: the address of the `Duplex` of each of this engine's ranks.
    block_size: the prefixes that it offers are multiples of this many tokens.
    listen: the "host:port" at which peers link with it, with port 0 for any free one.
    peers: the "host:port" of engines to link with, whenever they are there. A name stands for all
        its addresses, which may include this engine's own. One link serves both engines.
    timeout: a fetch may take this many seconds longer than computing would have.
    may_dial: says whether a host may be dialed, be it a peer's or that of a peer's ranks. It
        gets names as well as IP addresses. By default any host may be dialed with a secret or
        `insecure`, and otherwise only loopback.
    on_news: is called when an ask has come, or a peer has come or gone, so that an idle engine can
        wake. It runs on the thread that reads from all peers, and must not block.
    """

    def __init__(
        self,
        workers: str | Sequence[str],
        block_size: int,
        *,
        listen: str = "127.0.0.1:0",
        peers: str | Sequence[str] = (),
        timeout: float = 1,
        may_dial: Callable[[str], bool] | None = None,
        on_news: Callable[[], object] | None = None,
        secret: Secret = None,
        secret_file: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        network: Network | None = None,
        registry: CollectorRegistry | None = None,
    ) -> None:
        keys = auth.load_keys(secret_from(secret, secret_file))
        protected = checks.flag("insecure", insecure) or bool(keys)
        checks.function("may_dial", may_dial := may_dial or (lambda h: protected or is_loopback(h)))
        may_dial = partial(_allows, may_dial)
        checks.function("on_news", on_news := on_news or (lambda: None))
        checks.instance("network", network := network or Network(), Network)
        if registry is not None:
            checks.instance("registry", registry, CollectorRegistry)
        listed = read_addresses("peers", peers or None)
        for host, _ in map(parse_address, listed):
            if is_ip(host) and not may_dial(host):
                raise ValueError(f"the peer at {host} may not be dialed")
        place = Place(
            read_addresses("workers", workers or []),
            checks.integer("block_size", block_size, 1, MAX_TOKENS),
            listed,
            keys,
            may_dial,
            network.peer_timeout,
        )
        timeout, where = checks.seconds("timeout", timeout), listening_place(listen, protected)
        self._may_dial, self._on_news, metrics = may_dial, on_news, Metrics.of(registry)
        self._metrics = metrics.prefixes
        self._metrics.show()
        self._asks: deque[Ask] = deque()
        self._ids: OrderedDict[str, None] = OrderedDict()
        self._fleet = opened(lambda: Fleet(place, metrics, self._called, self._tell_news))
        self._lock = self._fleet.reactor
        self._fetcher = Fetcher(self._lock, self._metrics, timeout)
        try:
            port = self._fleet.listen(*where)
            host = parse_address(advertised(where[0], port, network.advertise))[0]
            atexit.register(self.close)
        except BaseException:
            self.close()
            raise
        self.address = format_address(host, port)
        """What other engines list in `peers`."""

    @property
    def num_peers(self) -> int:
        """How many engines it is linked with."""
        return len(self._fleet.links)

    def link(self, address: str) -> None:
        """Link with one more engine, unless they are linked. It is dialed for up to 30 s.

        Raises ValueError if `may_dial` forbids it.
        """
        (address,) = read_addresses("address", [address])
        if not self._may_dial(host := parse_address(address)[0]):
            raise ValueError(f"the peer at {host} may not be dialed")
        self._fleet.learn(address)

    def offer(self, names: Iterable[bytes]) -> None:
        """Tell the peers that these prefixes are held. Offer a prefix's shorter ones too."""
        self._lock.run(self._fleet.change, _read_names(names), True)

    def withdraw(self, names: Iterable[bytes]) -> None:
        """Tell the peers that these prefixes are held no more. Withdraw the longer ones first."""
        self._lock.run(self._fleet.change, _read_names(names), False)

    def find(
        self, names: PrefixNames, have: int, limit: int, *, confirm: bool = False
    ) -> Fetch | None:
        """Return the longest prefix that is worth fetching, or None if there is none.

        have: how many of the prompt's first tokens this engine's own cache has.
        limit: the most that it could use, usually all but the last token.
        confirm: asks the holders how much they can serve. A cache with sliding windows or states
            needs this, as it cannot resume from every prefix that it offers. See `Fetch.pending`.
        """
        checks.instance("names", names, PrefixNames)
        have = checks.integer("have", have, 0)
        limit = min(checks.integer("limit", limit, 0), names.longest)
        with self._lock:
            began, known = time.monotonic(), dict[int, bytes]()
            links = self._fleet.links.values()
            offers = {link: link.longest(names, known, have, limit) for link in links}
            worth, outcome = self._fetcher.rank(offers, have)
            self._metrics.lookup_seconds.inc(time.monotonic() - began)
            if worth:
                ranked = {link: offers[link] for link in worth}
                return Fetch(self._fetcher, names, have, ranked, confirm)
            self._metrics.lookups.labels(outcome if links else "no_peers").inc()
            return None

    def computed(self, num_tokens: int, seconds: float) -> None:
        """Say how long a step of prompts took. Until this is called, every fetch seems worth it."""
        sample = checks.integer("num_tokens", num_tokens, 1), checks.seconds("seconds", seconds)
        self._lock.run(self._fetcher.compute.add, *sample)

    def asks(self) -> list[Ask]:
        """Return what peers have asked for since the last call, and still wait for."""
        if not self._asks:
            return []
        with self._lock:
            asks, self._asks = self._asks, deque()
            return [ask for ask in asks if ask._is_wanted]  # noqa: SLF001

    def close(self) -> None:
        """End every link. From then on, nothing is found."""
        atexit.unregister(self.close)
        self._fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _called(self, link: Link, number: int, body: messages.Request | messages.Answer) -> None:
        if isinstance(body, messages.Answer):
            return self._fetcher.answered(link, number, body.tokens)
        if body.id:
            if body.id in self._ids:
                raise ValueError("the id was used before")
            self._ids[body.id] = None
            if len(self._ids) > REMEMBERED:
                self._ids.popitem(last=False)
        if len(self._asks) >= _MOST_ASKS:
            self._asks.popleft().refuse()
        self._asks.append(Ask(self._lock, self._metrics, link, number, body))
        return self._tell_news()

    def _tell_news(self) -> None:
        try:
            self._on_news()
        except Exception:
            log.exception("on_news failed")


def set_model(sharing: PrefixSharing, offered: Contents, wanted: Contents) -> None:
    """For the adapters that compare contents: fetch only from peers whose model is `wanted`."""
    sharing._lock.run(sharing._fleet.set_model, offered, wanted)  # noqa: SLF001


def _allows(may_dial: Callable[[str], bool], host: str) -> bool:
    try:
        return bool(may_dial(host))
    except Exception as error:
        log.debug("may_dial(%r) failed, which counts as no: %r", host, error)
        return False


def _read_names(names: Iterable[bytes]) -> tuple[bytes, ...]:
    given = checks.sequence("names", names)
    if not (set(map(type, given)) <= {bytes} and set(map(len, given)) <= {NAME_BYTES}):
        raise ValueError("names must be those that a PrefixNames has returned")
    return given
