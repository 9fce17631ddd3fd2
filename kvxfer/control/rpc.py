"""Numbered requests and their replies, over any connection."""

import itertools
import logging
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from kvxfer.control.reactor import Reactor
from kvxfer.errors import REASONS, TransferError, printable
from kvxfer.util.latch import Latch
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
R = TypeVar("R")


class Request(msgspec.Struct, tag_field="op", tag=str.lower):
    """The base of requests over ZMQ. The two static methods give the form of their replies."""

    @staticmethod
    def write_reply(result: Any, error: TransferError | None) -> Any:
        return {"error": error.reason, "message": error.message} if error else {"result": result}

    @staticmethod
    def read_reply(body: Any, address: str) -> Any:
        """Return the result, or raise the server's error."""
        if reason := body.get("error"):
            message = f"{address} says: {printable(body.get('message'))}"
            raise TransferError(reason if reason in REASONS else "protocol", message)
        return body["result"]


@dataclass(frozen=True)
class Call(Generic[R]):
    """A request that a server has received. Answer it once, from any thread and at any time."""

    request: R
    peer: str
    """Names the client's connection."""
    respond: Callable[[Any, TransferError | None], None]

    def reply(self, result: Any = None) -> None:
        self.respond(result, None)

    def fail(self, error: Exception) -> None:
        """A ValueError is the client's fault, and any other kind but TransferError is a bug."""
        if isinstance(error, ValueError):
            error = TransferError("rejected", str(error))
        elif not isinstance(error, TransferError):
            log.error("a call failed", exc_info=error)
            error = TransferError("internal", repr(error))
        self.respond(None, error)


class RpcServer:
    """Handlers by the request's class. They run on the control thread, so they must not block.

    refusal: what a request of any other class is told.
    """

    def __init__(self, refusal: str = "this daemon does not know the request") -> None:
        self.refusal = refusal
        self.handlers: dict[type, Callable[[Call[Any]], object]] = {}
        self.leave: Callable[[str], object] = lambda peer: None

    def on(self, kind: type[R], handler: Callable[[Call[R]], object]) -> None:
        """An exception from the handler is the call's reply."""
        self.handlers[kind] = handler

    def on_leave(self, handler: Callable[[str], object]) -> None:
        """Call `handler(peer)` when a client's connection has ended."""
        self.leave = handler

    def dispatch(self, call: Call[Any]) -> None:
        try:
            if not (handler := self.handlers.get(type(call.request))):
                raise TransferError("rejected", self.refusal)
            handler(call)
        except Exception as error:
            call.fail(error)


@dataclass(slots=True)
class _Reply:
    came: Latch = field(default_factory=Latch)
    result: Any = None
    error: TransferError | None = None


class RpcClient:
    """The calls that await a reply. `call` is for any thread; the others need the lock."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._numbers = itertools.count(1)
        self._waiting: dict[int, _Reply] = {}

    def call(
        self,
        send: Callable[[int], None],
        timeout: float,
        late: str,
        undo: Callable[[Any], object] | None = None,
    ) -> Any:
        """Call `send(number)` under the lock, and return the reply. `late` words the expiry.

        `undo` is given a result that has come, but that an exception keeps from the caller.
        """
        number, reply = next(self._numbers), _Reply()
        try:
            self._waiting[number] = reply
            self._reactor.run(send, number)
            if not reply.came.wait(timeout) and self._reactor.run(self._waiting.pop, number, None):
                raise TransferError("expired", late)
            if reply.error:
                raise copy(reply.error)
            return reply.result
        except BaseException:
            self._reactor.run(self._waiting.pop, number, None)
            if undo and reply.result:
                undo(reply.result)
            raise

    def resolve(self, number: int, result: Any, error: TransferError | None = None) -> bool:
        """Returns False if the caller has given up."""
        if reply := self._waiting.pop(number, None):
            reply.result, reply.error = result, error
            reply.came.set()
        return bool(reply)

    def fail_all(self, error: TransferError) -> None:
        for number in list(self._waiting):
            self.resolve(number, None, error)
