"""What a check says."""

from dataclasses import dataclass, field
from typing import Literal

from kvxfer.errors import printable

Status = Literal["ok", "skip", "warn", "fail"]


@dataclass
class Finding:
    """`skip` is for what is absent and not asked for. Every `warn` and `fail` has a `fix`."""

    name: str
    status: Status
    detail: str
    fix: str | None = None
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.detail = printable(self.detail, 2000)
        if self.status in ("ok", "skip"):
            self.fix = None


def lack(needed: bool, useful: bool = False) -> Status:
    """How bad it is that something does not work."""
    return "fail" if needed else "warn" if useful else "skip"
