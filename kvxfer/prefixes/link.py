"""One other engine, for as long as the connection to it lasts."""

from typing import Protocol

from kvxfer.control.connection import Connection, Handler
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.prefixes import messages
from kvxfer.prefixes.names import PrefixNames
from kvxfer.prefixes.rates import FetchTimes
from kvxfer.protocol.messages import PREFIXES, Call, Hello, Message
from kvxfer.util.limits import MAX_PREFIXES


class Listener(Protocol):
    def opened(self, link: "Link") -> None: ...
    def received(self, link: "Link", number: int, body: messages.AnyBody) -> None: ...
    def lost(self, link: "Link", error: TransferError) -> None: ...


class Link(Handler):
    """Used under the lock."""

    about: messages.Describe
    """Once `engine` is set."""

    def __init__(self, connection: Connection, listener: Listener) -> None:
        self.connection, self._listener = connection, listener
        self.engine: bytes | None = None
        """The peer's random id, once it has described itself."""
        self.keys = _core.KeySet(MAX_PREFIXES)
        self.times = FetchTimes()
        self.usable = False
        """Whether its model is ours, and we may dial its workers."""

    @property
    def silent(self) -> bool:
        return not self.connection.is_open or self.connection.is_quiet

    def send(self, body: messages.Body, number: int = 0) -> None:
        self.connection.send(Call(number, body))

    def longest(self, names: PrefixNames, known: dict[int, bytes], beyond: int, limit: int) -> int:
        """Return the length of the longest prefix that it offers, or 0 if that is not `beyond`.

        `known` keeps the names that have been worked out, for the other peers.
        """
        size, keys = self.about.block_size, self.keys
        low, high = beyond // size, limit // size
        found, middle = 0, low + 1  # the shortest first, as most peers lack even that
        while low < high:
            if (length := middle * size) not in known:
                known[length] = names.name(length)
            if known[length] in keys:
                low, found = middle, length
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
        return found

    def greeted(self, hello: Hello) -> None:
        if hello.role != PREFIXES:
            raise TransferError("mismatch", "one port shares prefixes, the other moves caches")

    def opened(self, link: _core.Link) -> None:
        self._listener.opened(self)

    def received(self, message: Message) -> None:
        if not (isinstance(message, Call) and (body := messages.read(message.body))):
            return
        if not (self.engine or isinstance(body, messages.Describe)):
            raise ValueError("the engine has not described itself")
        if isinstance(body, messages.Keys):
            self.keys.update(body.added, body.removed)
        else:
            self._listener.received(self, message.call, body)

    def lost(self, error: TransferError) -> None:
        self.keys = _core.KeySet(0)
        self._listener.lost(self, error)
