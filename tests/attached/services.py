"""Daemons that serve programs, and what the tests' programs do with them."""

import itertools

import pytest

import kvxfer
from kvxfer.attached.messages import Report
from kvxfer.attached.unix import greet
from kvxfer.workload.pattern import Pattern
from tests.daemon.processes import GEOMETRY, Daemon, until

BLOCKS, BLOCK_SIZE, LAYERS = 32, 8, 3
ROLES = ("prefill", "decode")
_numbers = itertools.count()


class Services:
    def __init__(self, folder):
        self.folder, self.daemons = folder, {}
        self._started, self._clients = [], []

    def start(self, role, flags="", geometry=f"{GEOMETRY} --max-block-num {BLOCKS}"):
        listen = "--listen 127.0.0.1:0" if role == "decode" else ""
        daemon = Daemon(f"{role} {listen} {geometry} {flags} --socket", self.folder / role)
        self._started.append(daemon)
        self.daemons[role] = daemon
        return daemon

    def start_both(self, flags="", **options):
        for daemon in [self.start(role, flags, **options) for role in ROLES]:
            daemon.logged("serving programs")

    def attach(self, role):
        self._clients.append(kvxfer.attach(self.folder / role, timeout=60))
        return self._clients[-1]

    def attach_both(self):
        return [self.attach(role) for role in ROLES]

    def status(self, role):
        hello = greet(self.folder / role, Report, 30)
        hello.connection.close()
        return hello.answer.status

    def free_blocks(self, role):
        return self.status(role)["pool"]["free_blocks"]

    def until_empty(self):
        def empty(status):
            pool = status["pool"]
            return pool["free_blocks"] == pool["blocks"] and not status["programs"]

        until(lambda: all(empty(self.status(role)) for role in self.daemons))

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def close(self):
        self.close_clients()
        for daemon in self._started:
            daemon.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def new_id():
    return f"request-{next(_numbers)}"


def blocks_for(client, num_tokens, timeout=0):
    return client.allocate(-(-num_tokens // BLOCK_SIZE), timeout)


def start_send(client, id, to, num_tokens, **options):
    blocks = blocks_for(client, num_tokens)
    Pattern(client.cache).fill(id, blocks, num_tokens)
    return client.send(id, to, blocks, num_tokens, **options), blocks


def start_expect(client, id, num_tokens, **options):
    blocks = blocks_for(client, num_tokens)
    Pattern(client.cache).poison(blocks)
    return client.expect(id, blocks, num_tokens, **options), blocks


def announce(*transfers):
    for transfer, layer in itertools.product(transfers, range(LAYERS)):
        transfer.ready(layer)


def move(prefill, decode, num_tokens=20):
    """Move one request, check it, and free its blocks."""
    id = new_id()
    received, target = start_expect(decode, id, num_tokens)
    sent, source = start_send(prefill, id, decode.address, num_tokens)
    announce(sent)
    sent.wait(30)
    received.wait(30)
    assert Pattern(decode.cache).check(id, target, num_tokens) is None
    prefill.free(source)
    decode.free(target)
    return sent, received


def failure(transfer):
    with pytest.raises(kvxfer.TransferError) as caught:
        transfer.wait(30)
    return caught.value
