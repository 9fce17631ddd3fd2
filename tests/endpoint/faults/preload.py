"""Imported once by the server that ends fork from. Under emulation these take seconds each time."""

import importlib
from contextlib import suppress
from pathlib import Path

from kvxfer import SetupError

if any(Path("/sys/class/infiniband").glob("*")):
    with suppress(SetupError):  # the tests that need it say why
        importlib.import_module("kvxfer.transport.rdma.library").pyverbs()
