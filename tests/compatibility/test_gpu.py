"""The current code and a build of each release set up cuda-ipc between them."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.compatibility.released import ROOT, environment, tree

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.timeout(600)]
DEVICE, TRANSPORT = "cuda", "cuda-ipc"


def test_a_cache_moves_between_gpu_pools(direction):
    sending, receiving = (ROOT if name == "current" else tree(name) for name in direction)
    with ExitStack() as stack:

        def start(folder, *arguments):
            command = [sys.executable, "-P", "-m", "tests.compatibility.gpu_program", *arguments]
            program = subprocess.Popen(
                command, env=environment(folder), stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(program)
            stack.callback(program.kill)
            return program

        receiver = start(receiving, DEVICE)
        address = receiver.stdout.readline().strip()
        assert address
        sender = start(sending, DEVICE, address)
        for program, folder in (sender, sending), (receiver, receiving):
            assert program.stdout.read() == f"{TRANSPORT} {folder}/kvxfer/__init__.py\n"
