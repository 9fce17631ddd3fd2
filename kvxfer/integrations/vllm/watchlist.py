"""Which of a worker's waiting requests are worth a look, so that a step passes the idle ones by."""


class Watchlist:
    """Names, each with the transfer ids that it depends on. Any thread may call `note`."""

    def __init__(self) -> None:
        self._ids: dict[str, tuple[str, ...]] = {}
        self._names: dict[str, set[str]] = {}
        self._noted: set[str] = set()  # of ids
        self._new: set[str] = set()

    def __bool__(self) -> bool:
        """Whether `take` may have something."""
        return bool(self._new or self._noted)

    def add(self, name: str, *ids: str) -> None:
        self.remove(name)
        self._ids[name] = ids
        self._new.add(name)
        for id in ids:
            self._names.setdefault(id, set()).add(name)

    def remove(self, name: str) -> None:
        self._new.discard(name)
        for id in self._ids.pop(name, ()):
            self._names[id].remove(name)
            if not self._names[id]:
                del self._names[id]

    def note(self, id: str) -> None:
        if id in self._names:
            self._noted.add(id)

    def note_all(self) -> None:
        self._new.update(self._ids)

    def take(self) -> set[str]:
        """Return the names that were added, or had an id noted, since the last call."""
        names, self._new = self._new, set()
        while self._noted:
            names.update(self._names.get(self._noted.pop(), ()))
        return names
