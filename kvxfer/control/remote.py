"""Small requests to a listening end, on its own authenticated port. The daemons use them."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, Self

from kvxfer.cache.memory import Placement
from kvxfer.control import auth
from kvxfer.control.address import parse_address
from kvxfer.control.connection import HEARTBEAT_SECONDS, Connection
from kvxfer.control.manager import ConnectionManager
from kvxfer.control.reactor import Reactor
from kvxfer.errors import TransferError
from kvxfer.protocol.wire import Message
from kvxfer.settings import Network


class Call:
    """A request. `peer` names its Caller; a last call with no body says that the Caller went."""

    def __init__(self, reactor: Reactor, link: Connection, number: int, body: Any) -> None:
        self._reactor, self._link, self._number = reactor, link, number
        self.body = body
        self.peer = link.address

    def reply(self, body: Any) -> None:
        """From any thread, at any time."""
        with self._reactor:
            self._link.send({"type": "reply", "call": self._number, "body": body})


class Served(Protocol):
    _on_call: Callable[[Call], None] | None


def serve(end: Served, handler: Callable[[Call], None]) -> None:
    """Give a listening end's calls to `handler`, which runs on the control thread."""
    end._on_call = handler


class Answerer:
    """The listening end of a Caller's link."""

    def __init__(self, reactor: Reactor, link: Connection, end: Served) -> None:
        self._reactor, self._link, self._end = reactor, link, end

    def greeted(self, hello: Message) -> None:
        pass

    def opened(self) -> None:
        pass

    def tick(self, now: float) -> None:
        pass

    def received(self, message: Message) -> None:
        if message["type"] != "call" or message.get("body") is None:
            return
        if not self._end._on_call:
            self._link.close(TransferError("rejected", "this end is no daemon, and takes no calls"))
        self._pass_on(message["call"], message["body"])

    def lost(self, error: TransferError) -> None:
        self._pass_on(0, None)

    def _pass_on(self, number: int, body: Any) -> None:
        if handler := self._end._on_call:
            self._reactor.defer(handler, Call(self._reactor, self._link, number, body))


class Caller:
    """A link that carries calls and needs no cache. Failures are TransferErrors."""

    def __init__(
        self,
        address: str,
        secret: auth.Secret = None,
        timeout: float = 30,
        peer_timeout: float = Network.peer_timeout,
    ) -> None:
        parse_address(address)
        keys = auth.load_keys(secret)
        self._numbers = itertools.count(1)
        hello: Future[Placement] = Future()
        self._waiting: dict[int, Future[Any]] = {0: hello}
        self._reactor = Reactor(lambda error: self.lost(TransferError("internal", repr(error))))
        self._board = ConnectionManager(self._reactor, keys, peer_timeout, {"role": "caller"})
        self._closed = False
        with self._reactor:
            self._link = self._board.dial(address)
            self._link.handler = self
        self._reactor.soon(self._beat)
        try:
            pool = self._wait(0, hello, timeout, f"nobody answered at {address} in {timeout:g} s")
        except BaseException:
            self.close()
            raise
        self.spec, self.num_blocks = pool.spec, pool.num_blocks
        self.device = "cuda" if pool.on_gpu else "cpu"

    def call(self, body: Any, timeout: float = 30) -> Any:
        number = next(self._numbers)
        reply: Future[Any] = Future()
        with self._reactor:
            if error := self._link.error:
                raise TransferError(error.reason, error.message)
            self._waiting[number] = reply
            self._link.send({"type": "call", "call": number, "body": body})
        late = f"{self._link.address} did not reply in {timeout:g} s"
        return self._wait(number, reply, timeout, late)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._reactor.soon(self._board.hang_up, TransferError("closed", "the caller left"))
            self._reactor.stop(self._board.close)
        self._reactor.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def greeted(self, hello: Message) -> None:
        self._answer(0, read_pool(hello))

    def opened(self) -> None:
        pass

    def tick(self, now: float) -> None:
        pass

    def received(self, message: Message) -> None:
        if message["type"] == "reply":
            self._answer(message["call"], message.get("body"))

    def lost(self, error: TransferError) -> None:
        while self._waiting:
            self._waiting.popitem()[1].set_exception(TransferError(error.reason, error.message))

    def _answer(self, number: int, body: Any) -> None:
        if waiting := self._waiting.pop(number, None):
            waiting.set_result(body)

    def _wait(self, number: int, reply: Future[Any], timeout: float, late: str) -> Any:
        try:
            return reply.result(timeout)
        except TimeoutError:
            raise TransferError("expired", late) from None
        finally:
            with self._reactor:
                self._waiting.pop(number, None)

    def _beat(self) -> None:
        self._board.tick(time.monotonic())
        self._reactor.loop.call_later(HEARTBEAT_SECONDS, self._reactor.guarded, self._beat)


def read_pool(hello: Message) -> Placement:
    try:
        return Placement.from_dict(hello["pool"])
    except Exception as error:
        raise TransferError(
            "protocol", f"a pool's description is unusable: {error!r:.300}"
        ) from None
