"""The messages of the control channel, and their checks. docs/protocol.md explains each."""

from typing import Any

import msgpack

from kvxfer.errors import REASONS, TransferError, printable
from kvxfer.util.limits import MAX_ID_CHARS, MAX_PAYLOAD_BYTES, MAX_TAG_BYTES

VERSION = 1
OLDEST_VERSION = 1

Message = dict[str, Any]
Tag = str | bytes | int | None

# What each type must have. Further fields, and further types, are passed over.
_FIELDS: dict[str, dict[str, type[Any]]] = {
    "hello": {"version": int},
    "bye": {"reason": str, "message": str},
    "open": {"channel": int},
    "step": {"channel": int, "round": int},
    "hangup": {"channel": int, "cut": bool, "message": str},
    "want": {"id": str, "seconds": float},
    "offer": {
        "id": str,
        "ticket": int,
        "channel": int,
        "tokens": int,
        "seconds": float,
        "shares": list,
        "confirms": bool,
    },
    "grant": {"id": str, "ticket": int, "skip": int},
    "extend": {"id": str, "ticket": int, "upto": int, "blocks": dict},
    "confirm": {"id": str, "ticket": int},
    "ack": {"id": str, "bytes": int, "waited": float, "wire": float},
    "renew": {"id": str, "seconds": float},
    "fail": {"id": str, "reason": str, "message": str},
    "stopped": {"id": str, "ticket": int},
    "call": {"call": int},
    "reply": {"call": int},
}


def encode(message: Message) -> bytes:
    return _pack(message)  # type: ignore[no-any-return]


def decode(data: bytes) -> Message:
    """Return a message whose known fields have their types and bounds, or raise ValueError."""
    try:
        message = msgpack.unpackb(data)
    except Exception as error:
        raise ValueError(f"it is not msgpack: {error!r}") from None
    if type(message) is not dict or type(message.get("type")) is not str:
        raise ValueError("it has no type")
    for name, kind in _FIELDS.get(message["type"], {}).items():
        value = message.get(name, ...)
        if type(value) is not kind or (kind in (int, float) and not 0 <= value < 2**63):
            raise ValueError(f"its {name} is missing or wrong")
        if name == "id" and len(value) > MAX_ID_CHARS:
            raise ValueError("its id is too long")
    check_tag(message.get("tag"))
    if (payload := message.get("payload")) is not None:
        check_payload(payload)
    return message


def check_tag(tag: object) -> None:
    if tag is None:
        return
    if isinstance(tag, (str, bytes)):
        fits = len(tag.encode() if isinstance(tag, str) else tag) <= MAX_TAG_BYTES
    else:
        fits = isinstance(tag, int) and -(2**63) <= tag < 2**64
    if not fits:
        raise ValueError(
            f"tag must be a 64-bit integer, or text or bytes of at most {MAX_TAG_BYTES} bytes"
        )


def check_payload(payload: object) -> None:
    if not isinstance(payload, bytes) or len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"a payload must be bytes, at most {MAX_PAYLOAD_BYTES} of them")


def check_version(hello: Message) -> None:
    newest = hello["version"]
    oldest = hello.get("oldest", newest)
    if newest < OLDEST_VERSION or type(oldest) is not int or oldest > VERSION:
        raise TransferError(
            "protocol", f"one end speaks protocol version {VERSION}, the other version {newest}"
        )


def error_fields(error: TransferError) -> Message:
    return {"reason": error.reason, "message": error.message}


def peer_error(message: Message, peer: str) -> TransferError:
    """Return the error that a `bye` or a `fail` carries. A later release's reason is `internal`."""
    reason = message["reason"] if message["reason"] in REASONS else "internal"
    return TransferError(reason, f"{peer} says: {printable(message['message'], 2000)}")


# The C packer holds the GIL from start to end, so threads can share it.
_pack = msgpack.Packer().pack
