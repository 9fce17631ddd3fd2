"""Messages as bytes: each is a msgpack map, whose `type` names its class."""

from typing import Any, get_args

import msgspec

from kvxfer.protocol.messages import AnyMessage, Message, Ping
from kvxfer.util import checks

# A caller's id or tag may be of a subclass, such as numpy's, which msgspec leaves to us.
_AS_BASE: dict[type, Any] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
}


def _as_base(value: object) -> object:
    for base, convert in _AS_BASE.items():
        if isinstance(value, base):
            return convert(value)
    if (scalar := checks.plain(value)) is not value and type(scalar) in (*_AS_BASE, bool):
        return scalar
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


encode = msgspec.msgpack.Encoder(enc_hook=_as_base).encode
_decode = msgspec.msgpack.Decoder(AnyMessage).decode
_KNOWN_TYPES = {kind.__struct_config__.tag for kind in get_args(AnyMessage)}


class _Envelope(msgspec.Struct):
    type: str
    link: bytes = b""
    n: int = 0


def decode(data: bytes) -> Message:
    """Return a peer's message, with the declared types and bounds, or raise ValueError."""
    try:
        try:
            return _decode(data)
        except msgspec.ValidationError:
            envelope = msgspec.msgpack.decode(data, type=_Envelope)
            if envelope.type in _KNOWN_TYPES:
                raise
            return Ping(connection=envelope.link, n=envelope.n)
    except Exception as error:  # deep nesting is a RecursionError
        raise ValueError(str(error)) from None
