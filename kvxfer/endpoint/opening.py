"""Starting an endpoint's threads, so that no Ctrl-C leaves them running for nobody."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from kvxfer.native import _core


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


def opened(make: Callable[[], C]) -> C:
    """Return `make()`. Signal handlers wait for it, and if one then raises, it is closed."""
    made: list[C] = []
    try:
        _core.Lock().run(lambda: made.append(make()))
        return made[0]
    except BaseException:
        for each in made:
            each.close()
        raise
