"""A program under test and its peer, each in a process of its own."""

import itertools
import os
import threading
from pathlib import Path as File

import kvxfer
from tests.attached.services import BLOCKS
from tests.endpoint.faults.scarcity import held_by_process
from tests.endpoint.faults.support import NEVER, SPEC, move
from tests.harness.endpoints import Remote, until

TABLE, TOKENS = [0, 1, 2], 20
_numbers = itertools.count()


def new_id():
    return f"{os.getpid()}-{next(_numbers)}"


class Rig:
    def __init__(self, cluster, daemons):
        self.cluster, self.daemons = cluster, daemons

    def start(self, role):
        """Returns the program, which is a `sender` or a `receiver`, and its peer."""
        self.role, self.program = role, Remote()
        self.cluster.remotes.append(self.program)
        self.open()
        spec = self.program.run(spec_of)
        self.peer = (self.cluster.receiver if role == "sender" else self.cluster.sender)(spec)
        self.move()
        return self.program, self.peer

    def open(self):
        """Give the program a new endpoint."""
        if self.daemons:
            path = self.daemons.folder / ("prefill" if self.role == "sender" else "decode")
            self.program.address = self.program.run(attach, path)
        else:
            self.program.start(self.role.title(), SPEC, BLOCKS, self.cluster.path)

    @property
    def sender(self):
        return self.program if self.role == "sender" else self.peer

    @property
    def receiver(self):
        return self.peer if self.role == "sender" else self.program

    def move(self):
        move(self.sender, self.receiver, new_id(), TABLE, TABLE, TOKENS, seed=next(_numbers))

    def send(self, id, **options):
        self.sender.send(id, self.receiver.address, TABLE, TOKENS, timeout=NEVER, **options)

    def expect(self, id):
        self.receiver.expect(id, TABLE, TOKENS, timeout=NEVER)

    def begin(self):
        """Start a transfer at both sides, with no layer ready. Returns its id."""
        self.expect(id := new_id())
        self.send(id)
        return id

    def until_idle(self):
        until(lambda: not self.program.api("status")["transfers"], what="no transfer is left")


def until_only_main_thread(program):
    until(lambda: program.run(held)["names"] == ["MainThread"], what="its threads have ended")


# These run inside the program.


def attach(end, path):
    end.close()
    end.end, end.transfers = kvxfer.attach(path), {}
    end.cache = end.end.cache
    end.end.allocate(BLOCKS, timeout=30)
    return end.end.address


def spec_of(end):
    return end.cache.spec


def forget(end):
    end.end = end.cache = None
    end.transfers = {}


def held(_):
    """What an endpoint that is closed and forgotten must have given back."""
    return held_by_process() | {
        "mappings": File("/proc/self/maps").read_text().count("memfd:kvxfer"),
        "names": sorted(thread.name for thread in threading.enumerate()),
    }
