"""Runs the command line only as far as it reads its settings."""

import os
import runpy
import signal
import sys
import tempfile
from unittest import mock

from tests.compatibility.surface.facts import variables_read
from tests.compatibility.waiting import PATIENCE

ACTS = ("socket.", "subprocess.", "os.fork", "os.exec", "os.posix_spawn", "os.system", "_thread.")


def run_kvxfer(arguments):
    with mock.patch.object(sys, "argv", ["kvxfer", *arguments]):
        try:
            runpy.run_module("kvxfer", run_name="__main__")
        except SystemExit as end:
            return end.code or 0
    return 0


def dry_run(*arguments, candidates=()):
    """Run `kvxfer ...` in a child that ends just before its first socket, thread or process.

    Returns its exit status (0 if it got that far), its output, and the variables that it read.
    """
    with tempfile.TemporaryFile("w+") as said, tempfile.TemporaryFile("w+") as read:
        if not (pid := os.fork()):
            try:
                signal.alarm(PATIENCE)
                os.dup2(said.fileno(), 1), os.dup2(said.fileno(), 2)
                with variables_read(candidates) as seen:

                    def leave(status):
                        read.write(" ".join(seen))
                        for stream in (read, sys.stdout, sys.stderr):
                            stream.flush()
                        os._exit(status)

                    def guard(event, details):
                        heavy = event == "import" and details[0] in ("numpy", "torch", "zmq")
                        if heavy or event.startswith(ACTS):
                            leave(0)

                    if "--help" not in arguments:
                        sys.addaudithook(guard)
                    leave(run_kvxfer(arguments))
            finally:
                os._exit(70)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        said.seek(0), read.seek(0)
        return status, said.read(), read.read().split()
