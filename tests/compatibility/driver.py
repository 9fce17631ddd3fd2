"""driver FD: holds Senders and Receivers of whichever build it imports, for a test to call.

It must run on every release and on all later code, so it uses only the public API.
"""

import sys
import traceback
from multiprocessing.connection import Connection

from prometheus_client import CollectorRegistry

import kvxfer
from tests.compatibility.pool import Pool

WAIT_SECONDS = 50


class End(Pool):
    """A Sender or a Receiver on its pool. Transfers are named by their ids."""

    def __init__(self, kind, shape, wrapped, network=None, **options):
        super().__init__(shape, wrapped)
        self.registry = CollectorRegistry()
        options |= {"network": kvxfer.Network(**network or {}), "registry": self.registry}
        self.end = getattr(kvxfer, kind)(self.cache, **options)
        self.transfers = {}

    def send(self, id, **arguments):
        self.transfers[id] = self.end.send(id, **arguments)

    def expect(self, id, **arguments):
        self.transfers[id] = self.end.expect(id, **arguments)

    def offered(self):
        return {offer.id: (offer.num_tokens, offer.tag) for offer in self.end.offers()}

    def ready(self, id, layers=None):
        for layer in self.layers if layers is None else layers:
            self.transfers[id].ready(layer)

    def outcome(self, id):
        """Wait, and return "ok" or the error as "reason: message"."""
        try:
            self.transfers[id].wait(WAIT_SECONDS)
        except kvxfer.TransferError as error:
            return f"{error.reason}: {error.message}"
        return "ok"

    def on(self, id, name, *args):
        return use(self.transfers[id], name, *args)

    def api(self, name, *args):
        return use(self.end, name, *args)

    def metric(self, name):
        return self.registry.get_sample_value(name)


class Driver:
    def __init__(self):
        self.ends = []

    def open(self, *args, **kwargs):
        self.ends.append(End(*args, **kwargs))
        return len(self.ends) - 1

    def call(self, index, name, *args, **kwargs):
        return getattr(self.ends[index], name)(*args, **kwargs)

    def close_all(self):
        while self.ends:
            self.ends.pop().end.close()

    def modules(self):
        """The files of kvxfer that this process has loaded."""
        ours = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "kvxfer"]
        return [module.__file__ for module in ours if getattr(module, "__file__", None)]


def use(target, name, *args):
    """Call a method, or read an attribute."""
    found = getattr(target, name)
    return found(*args) if callable(found) else found


def serve(pipe):
    driver = Driver()
    pipe.send(kvxfer.Sender.__name__)  # loads the library, which is slow under emulation
    while True:
        try:
            name, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((getattr(driver, name)(*args, **kwargs), None))
        except Exception:
            # As text, since the test's process may not have this build's classes.
            pipe.send((None, RuntimeError(traceback.format_exc())))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
