"""A model of the native dispatcher, around the real handshake."""


class Dispatcher:
    """Stands in for a machine's handshake, and carries out the actions of each input at once.

    Native threads do not wait for Python, so any of their steps may come before any of its calls.
    """

    def __init__(self, handshake, node):
        self.real, self._node = handshake, node
        self._depth = 0

    @property
    def has_notices(self):
        return self.real.has_notices

    def give(self, name, *arguments):
        """An input that nothing can come before."""
        self._depth += 1
        try:
            self.real.set_time(self._node.clock())
            result = getattr(self.real, name)(*arguments)
            for action in self.real.take_actions():
                self._node.run_natively(action)
            return result
        finally:
            self._depth -= 1

    def __getattr__(self, name):
        def call(*arguments):
            if not self._depth:
                self._node.interrupt()
            return self.give(name, *arguments)

        return call
