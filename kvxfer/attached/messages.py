"""The messages between a program and its daemon. docs/protocol.md explains them."""

from collections.abc import Callable
from typing import Any, get_args

from msgspec import Struct, convert

from kvxfer.errors import TransferError
from kvxfer.protocol.messages import Payload, WireTables

VERSION = 1
"""Of these messages and of the progress table's format. Both sides must have the same."""


class Message(Struct, tag_field="type", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Request(Message, kw_only=True):
    """What has a `Reply`."""

    call: int = 0


class Verdict(Message, kw_only=True):
    """What may carry an error."""

    reason: str | None = None
    message: str | None = None

    @property
    def error(self) -> TransferError | None:
        return TransferError(self.reason, self.message or "") if self.reason else None

    def with_error(self, error: TransferError | None) -> "Verdict":
        if error:
            self.reason, self.message = error.reason, error.message
        return self


# The first exchange. The answer has the greeting's type, or is `Refused`.


class Greeting(Struct):
    type: str
    version: int


class Welcome(Message, tag="attach"):
    role: str
    address: str | None
    pool: dict[str, Any]
    slots: tuple[int, int] | None


class Report(Message, tag="status"):
    status: Any


class Refused(Message):
    message: str


# From the program.


class Allocate(Request):
    count: int
    seconds: float


class Connect(Request):
    address: str
    seconds: float


class Status(Request):
    pass


class Offers(Request):
    pass


class Slots(Request):
    """Ask for more slots of the progress table."""


class Free(Message):
    blocks: list[int]


class Send(Message):
    arguments: tuple[str, list[str], WireTables, int, float, Any, int, bool]
    """The first fields of a SendRequest."""
    slot: int
    generation: int
    priority: int = 0


class Expect(Message):
    arguments: tuple[str, WireTables, int, int, float, Any, list[str]]
    """The first fields of an ExpectRequest."""
    gated: bool
    priority: int = 0


class OpenGate(Message, tag="pass"):
    id: str


class Extend(Message):
    id: str
    blocks: WireTables
    upto: int


class SetPayload(Message, tag="payload"):
    id: str
    payload: Payload


class Cancel(Message):
    id: str


class Renew(Message):
    id: str
    seconds: float


class Reject(Message):
    id: str
    why: str
    source: list[str]


class Abort(Message):
    """The program has lost track of its transfers, so the daemon must end them all."""


class Leave(Message):
    """The program's GPU is idle, and it will touch the pool no more."""


# From the daemon.


class Reply(Verdict):
    call: int
    to: str
    """The request's type."""
    result: Any = None


class Ended(Verdict):
    id: str
    facts: tuple[int, str, bytes | None, list[tuple[int, float, float]]] | None = None
    """The transfer's `nbytes`, `transport`, `payload` and `spans`."""


class Draining(Message):
    pass


class Bye(Verdict):
    """The daemon touches none of the program's blocks any more."""


_Requests = Allocate | Connect | Status | Offers | Slots
_AboutTransfers = Send | Expect | OpenGate | Extend | SetPayload | Cancel | Renew | Reject


def _reader(union: Any) -> Callable[[Any], Message]:
    """Return what checks a map and makes it one of these messages, or raises ValueError."""
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(union)}

    def read(fields: Any) -> Message:
        try:
            kind = kinds[fields["type"]]  # as `convert` would study the whole union for each call
        except (LookupError, TypeError):
            kind = union  # for its error
        return convert(fields, kind)  # type: ignore[no-any-return]

    return read


from_program = _reader(_Requests | _AboutTransfers | Free | Abort | Leave)
from_daemon = _reader(Reply | Ended | Draining | Bye)
