"""The native thread that reads the connections, and what it leaves for Python."""

from collections.abc import Callable

from kvxfer.control.reactor import Reactor
from kvxfer.native import _core
from kvxfer.util import cores

_BURST = 32  # in one turn of the loop


class Messenger:
    """It ends with the control thread. Used under the reactor's lock."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.native = _core.Messenger(cores.POLL_NS)
        self.readers: dict[int, Callable[[_core.Mail], object]] = {}
        """By the key of a port or a link."""
        self.on_alert: Callable[[], object] = lambda: None
        """For whoever else has the native side wake the control thread."""
        reactor.before_closing_sockets = self.native.stop
        reactor.soon(reactor.loop.add_reader, self.native.fd, reactor.guarded, self.deliver)

    def deliver(self, most: int = _BURST) -> None:
        """On the control thread: give the mail that waits to its readers."""
        for _ in range(most):
            if (mail := self.native.take()) is None:
                break
            if not mail.key:
                raise RuntimeError(mail.data.decode(errors="replace"))
            if reader := self.readers.get(mail.key):
                reader(mail)
        self.on_alert()
