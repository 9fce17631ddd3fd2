"""A `PrefixSharing` in a process of its own, as another engine's is."""

from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry

from kvxfer import PrefixNames, PrefixSharing
from kvxfer.prefixes import messages
from kvxfer.util.process import Child
from tests.harness.endpoints import CONTEXT, PATIENCE, Remote, until

PROMPT = list(range(1000, 1200))


class Engine:
    def __init__(self):
        self.sharing = None

    def open(self, workers="127.0.0.1:1", block_size=16, **options):
        self.registry = CollectorRegistry()
        self.sharing = PrefixSharing(workers, block_size, registry=self.registry, **options)
        self.address, self.block_size = self.sharing.address, block_size
        return self.address

    def close(self):
        if self.sharing:
            self.sharing.close()

    def offer(self, upto, prompt=PROMPT):
        self.sharing.offer(PrefixNames(prompt).names(self.block_size, upto, self.block_size))

    def withdraw(self, after, prompt=PROMPT):
        first = after + self.block_size
        self.sharing.withdraw(PrefixNames(prompt).names(first, len(prompt), self.block_size))

    def find(self, have=0, prompt=PROMPT, **options):
        return self.sharing.find(PrefixNames(prompt), have, len(prompt) - 1, **options)

    def longest(self, *arguments):
        return fetch.num_tokens if (fetch := self.find(*arguments)) else 0

    def wait_for(self, length):
        until(lambda: self.longest() == length, what=f"{length} tokens are found")

    def answer(self, held):
        """Wait for an ask, and return its id and its length."""
        (ask,) = until(self.sharing.asks)
        ask.refuse() if held is None else ask.answer(held)
        return ask.id, ask.num_tokens

    def num_peers(self):
        return self.sharing.num_peers

    def metric(self, name, **labels):
        return self.registry.get_sample_value(f"kvxfer_{name}", labels)

    def lookups(self, outcome):
        return self.metric("prefix_lookups_total", outcome=outcome)

    def say(self, body):
        """Send what no release does."""
        with self.sharing._lock:
            for link in self.sharing._fleet.links.values():
                link.send(body)

    def run(self, function, *arguments):
        return function(self, *arguments)


class Other(Remote):
    """Has Engine's methods."""

    def __init__(self, **options):
        child = Child("an engine", Engine, CONTEXT.get_start_method(), PATIENCE)
        self._pipe, self.process = child.pipe, child.process
        self.address = self.open(**options)


@pytest.fixture
def fleet():
    """`here` starts an engine in this process, and `other` in one of its own."""

    class Fleet:
        def here(self, **options):
            stack.callback((engine := Engine()).close)
            engine.open(**options)
            return engine

        def other(self, **options):
            stack.callback((engine := Other(**options)).kill)
            return engine

    with ExitStack() as stack:
        yield Fleet()


def request(id):
    return messages.Request(bytes(32), 16, 30, id)
