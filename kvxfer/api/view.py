"""The calls that the public endpoints share. Each checks its arguments, and asks the endpoint."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from kvxfer.api.positional import also_by_position, named
from kvxfer.cache.kvcache import KVCache
from kvxfer.control.auth import Secret
from kvxfer.endpoint.arguments import expect_request, read_addresses, send_request
from kvxfer.endpoint.interface import Endpoint
from kvxfer.endpoint.opening import opened
from kvxfer.endpoint.transfer import Offer, Transfer, slots_of
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.messages import Tag
from kvxfer.util import checks

E = TypeVar("E", bound=Endpoint)


class View(Generic[E]):
    def __init__(self, cache: KVCache, start: Callable[[], E], in_use_with: object = None) -> None:
        """The endpoint closes by itself once `in_use_with`, or else this view, is garbage."""

        def adopt() -> E:
            endpoint, user = start(), self if in_use_with is None else in_use_with
            self._if_dropped = weakref.finalize(user, _dropped, weakref.ref(endpoint))
            self._if_dropped.atexit = False
            return endpoint

        self._endpoint = opened(adopt)
        self.cache = cache
        """The pool that blocks are sent from or received into."""
        self.address = self._endpoint.address
        """Where peers reach this endpoint, as "host:port". It is None if it does not listen."""
        if type(self).close is not View.close:  # a subclass has more to close, so it is kept
            atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        """False once it is closed, or a background thread, the device or its daemon has failed.

        It is false while an RDMA queue pair cannot be destroyed, and `status()` then says so.
        It is also false in a forked child, where every call but `close` raises ValueError.
        """
        return self._endpoint.healthy

    @property
    def draining(self) -> bool:
        """True once new transfers are refused: after `drain`, `close` or a failure."""
        return self._endpoint.draining

    def finished(self) -> list[Transfer]:
        """Return each of its transfers that has ended since the last call. This does not block.

        It keeps the last 65,536. Once 64 MiB of later payloads have arrived, a transfer with a
        payload is kept only for as long as the program holds it too.
        """
        return self._endpoint.finished()

    def connect(self, address: str, timeout: float = 30) -> dict[str, Any]:
        """Connect to a peer now, and not in the first transfer. Return its entry of `status()`.

        A sender's call also chooses the transport. It blocks for up to `timeout` seconds, and
        raises TransferError if the peer does not answer or does not fit.
        """
        seconds = checks.seconds("timeout", timeout)
        (address,) = read_addresses("address", [address])
        return self._endpoint.connect(address, seconds)

    def status(self) -> dict[str, Any]:
        """Return the peers and the transfers in flight, with the keys in docs/monitoring.md.

        A `Client` gets the whole daemon's, with its pool and its attached programs.
        """
        return self._endpoint.status()

    def drain(self, timeout: float = 30) -> bool:
        """Refuse new transfers, and wait up to `timeout` seconds for those in flight.

        Returns whether all have ended. It waits for their callbacks too.
        New transfers fail as `closed` from here on.
        """
        return self._endpoint.drain(checks.patience(timeout))

    def close(self) -> None:
        """Fail what is in flight, and return once nothing can touch its blocks.

        Leaving a `with` block calls it, and so does the interpreter's exit. A `Client` also waits
        for the GPU and frees its blocks: the tensors stay mapped, but are other programs' now.

        It waits for the callbacks that are due, unless one blocks for 5 s. A signal handler or a
        callback may call it. In a forked child it does nothing.
        """
        self._endpoint.close()
        self._if_dropped.detach()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _needs(self, sending: bool, what: str) -> Endpoint:
        if self._endpoint.sending is not sending:
            wanted, actual = ("prefill", "decode") if sending else ("decode", "prefill")
            raise ValueError(f"`{what}` needs a {wanted} daemon, but this one is a {actual}")
        return self._endpoint


class Sends(View[E]):
    @also_by_position("timeout")
    def send(
        self,
        id: str,
        to: str | Sequence[str] | None = None,
        blocks: Blocks | None = None,
        num_tokens: int | None = None,
        *unnamed: float,
        timeout: float = 30,
        tag: Tag = None,
        upto: int | None = None,
        has_payload: bool = False,
        priority: int = 0,
    ) -> Transfer:
        """Offer a request's cache, and return at once. Each layer leaves after its `ready`.

        Every prefill rank makes the same call. Once a layer is ready, do not change or free its
        blocks until the transfer is done. A bad argument raises ValueError; any other refusal
        fails the transfer that is returned. If it raises, even for Ctrl-C, no transfer is left.
        Pass every argument after `num_tokens` by name.

        id: names the transfer at both sides. A retry takes a new one; reuse is a ValueError.
        to: the receiver's address, or one for each rank of each decode instance. Without it, the
            sender must listen, and receivers ask for the cache by `expect(source=...)`.
        blocks: required. `blocks[i]` holds this rank's tokens from its `i * block_size`th on. A
            spec with several groups takes a dict with such a table for each.
        num_tokens: required. It must equal the receiver's.
        timeout: the seconds after which the transfer fails as `expired`, unless it is renewed.
        tag: text, bytes or an integer that must equal the receiver's, such as the prompt's hash.
        upto: for chunked prefill, the token at which the first chunk ends. `Transfer.extend`
            begins each later chunk.
        has_payload: promises a call of `Transfer.set_payload`.
        priority: a signed 64-bit integer. Among transfers that have data ready, a higher one goes
            first, across peers too. Equals go by fair shares between peers, and by fewest bytes
            left within a peer. One turn in eight ignores priority, so nothing starves. The lowest,
            `-2**63`, also leaves half of the endpoint's threads idle. If the receiver's is not 0,
            that counts instead.
        """
        if unnamed:
            (timeout,) = named(Sends.send, unnamed, timeout=timeout)
        pool = self._needs(True, "send").pool
        request = send_request(
            pool, id, to, blocks, num_tokens, timeout, tag, upto, has_payload, priority
        )
        return self._endpoint.send(request)

    def ready(self, layer: int, transfers: Iterable[Transfer]) -> None:
        """Do `Transfer.ready` for a whole batch, with one CUDA event and no message.

        If it raises ValueError, the layer is ready for none of them.
        """
        self._needs(True, "ready").progress.publish(layer, slots_of(transfers))


class Receives(View[E]):
    @also_by_position("skip_tokens", "timeout")
    def expect(
        self,
        id: str,
        blocks: Blocks,
        num_tokens: int,
        *unnamed: float,
        skip_tokens: int = 0,
        timeout: float = 30,
        tag: Tag = None,
        source: str | Sequence[str] | None = None,
        priority: int = 0,
    ) -> Transfer:
        """Reserve blocks for a request, and return at once. It may come before or after `send`.

        The blocks are written only after the work queued so far on the current CUDA stream. Do not
        read, write or free them until the transfer is done. A bad argument raises ValueError; any
        other refusal fails the transfer that is returned. If it raises, even for Ctrl-C, no
        transfer is left. Pass every argument after `num_tokens` by name.

        id: the sender's id. A retry takes a new one; reuse is a ValueError.
        blocks: `blocks[i]` takes this rank's tokens from its `i * block_size`th on. A spec with
            several groups takes a dict with such a table for each. No other transfer may be
            receiving into them.
        num_tokens: the request's whole length. It must equal the sender's.
        skip_tokens: how many of the first tokens are here already. They are neither sent nor
            written. If that is all of them, the transfer still waits for `send` and its payload.
        timeout: the seconds after which the transfer fails as `expired`, unless it is renewed.
        tag: must equal the sender's.
        source: the address of every prefill rank, if they listen and were not told ours.
        priority: a signed 64-bit integer. Among transfers that have data ready, a higher one goes
            first, across peers too. Equals go by fair shares between peers, and by fewest bytes
            left within a peer. One turn in eight ignores priority, so nothing starves. If it is 0,
            the sender's counts.
        """
        if unnamed:
            skip_tokens, timeout = named(
                Receives.expect, unnamed, skip_tokens=skip_tokens, timeout=timeout
            )
        endpoint = self._needs(False, "expect")
        request = expect_request(
            endpoint.pool, id, blocks, num_tokens, skip_tokens, timeout, tag, source, priority
        )
        return endpoint.expect(request)

    def offers(self) -> list[Offer]:
        """Return the sends that nobody expects yet, oldest first."""
        return self._needs(False, "offers").offers()

    def reject(self, id: str, why: str = "", *, source: str | Sequence[str] | None = None) -> None:
        """Turn a send down, now or when it comes, so that it fails as `rejected`.

        `why` goes into the error's message. Listening senders in `source` are told at once.
        A `Client` of a prefill daemon does what `Sender.reject` does, and a `Client` never
        rejects another program's transfer.
        """
        checks.transfer_id(id)
        if addresses := read_addresses("source", source):
            self._needs(False, "source")
        self._endpoint.reject(id, why, addresses)


def endpoint_of(view: View[E]) -> E:
    """For the parts of kvxfer that need more of an endpoint than its users do."""
    return view._endpoint  # noqa: SLF001


def secret_from(secret: Secret, secret_file: str | os.PathLike[str] | None) -> Secret:
    if secret_file is None:
        return secret
    if secret is not None:
        raise ValueError("give `secret` or `secret_file`, not both")
    if not isinstance(secret_file, str | os.PathLike):
        raise ValueError(f"secret_file must be a path, not a {type(secret_file).__name__}")
    return Path(secret_file).expanduser()


def _dropped(endpoint: weakref.ref[Endpoint]) -> None:
    if found := endpoint():  # its threads hold it for as long as it is open
        found.dropped()
