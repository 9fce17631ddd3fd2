"""The errors with which an endpoint fails a transfer by itself."""

from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.protocol.contents import mismatch
from kvxfer.util import limits


def handshake_error(transfer_id: str, failure: _core.Failure) -> TransferError:
    match failure.cause:
        case _core.Cause.MISMATCH:
            return mismatch(transfer_id, failure.sent, failure.wanted)
        case _core.Cause.CHECKSUM:
            what = f"layer {failure.layer} of {transfer_id!r} differs from its source"
            return TransferError("checksum", what)
        case _core.Cause.PROTOCOL:
            return TransferError("protocol", failure.text)
        case _core.Cause.NO_MEMORY:
            return own_error(MemoryError())
    return own_error(RuntimeError(failure.text))


def own_error(cause: Exception) -> TransferError:
    """What a transfer or a connection ends with when this endpoint is at fault, and not a peer."""
    what = "ran out of memory" if isinstance(cause, MemoryError) else f"failed with {cause!r:.300}"
    return TransferError("internal", f"the endpoint {what} while it served a transfer")


def too_many(in_flight: int) -> TransferError | None:
    if in_flight < limits.MAX_TRANSFERS:
        return None
    return TransferError(
        "limit", f"an endpoint has at most {limits.MAX_TRANSFERS} transfers at once"
    )
