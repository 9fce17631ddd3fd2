"""What can go wrong with a transfer."""

# Every reason, and whether a new attempt may succeed without anything being changed.
REASONS: dict[str, bool] = {
    "cancelled": False,  # either side called cancel()
    "rejected": False,  # the receiver turned the offer down
    "mismatch": False,  # the specs, tags or token counts differ
    "auth": False,  # the secrets differ
    "transport": False,  # no transport that was asked for works between the two
    "protocol": False,  # the peer speaks another version, or broke this one
    "duplicate": True,  # the id was used before
    "expired": True,  # either side's deadline passed
    "peer_lost": True,  # the peer died, restarted or went silent
    "link_lost": True,  # the channel broke, or was closed to fence another transfer
    "checksum": True,  # the destination differs from the source
    "limit": True,  # too many peers or transfers
    "closed": True,  # either side is draining or closed
    "internal": True,  # a background thread or the device failed
}


class TransferError(Exception):
    """A transfer has failed, or a peer could not be reached.

    The transfer's blocks are the caller's again. At the receiver they hold nothing of value.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason: str = reason
        """A short, stable name for the cause, such as `"expired"`. docs/failures.md lists them."""
        self.message: str = message
        """What happened, for a person to read. Its wording may change between releases."""
        self.retryable: bool = REASONS[reason]
        """Whether a new attempt, under a new id, may succeed with nothing else changed."""

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class SetupError(RuntimeError):
    """This host lacks something that was asked for. The message says what, and how to get it."""


FAILURES = (ValueError, SetupError, TransferError, OSError, MemoryError)
"""What a command reports in one line. Any other exception is a bug."""


def rejection(transfer_id: str, why: str) -> TransferError:
    reason = f": {printable(why)}" if why else ""
    return TransferError("rejected", f"{transfer_id!r} was rejected{reason}")


def printable(text: object, limit: int = 600) -> str:
    """Return a peer's or a user's text as one bounded line that no terminal or log interprets."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[: limit + 1])
    return line if len(line) <= limit else line[:limit] + "..."
