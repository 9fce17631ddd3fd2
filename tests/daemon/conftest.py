import pytest

from tests.daemon.processes import GEOMETRY, Daemon


@pytest.fixture
def start():
    """Start a daemon that ends with the test."""
    daemons = []

    def start(*arguments, **options):
        daemons.append(Daemon(*arguments, **options))
        return daemons[-1]

    yield start
    for daemon in reversed(daemons):
        daemon.close()


@pytest.fixture
def start_decode(start):
    def start_decode(flags="", *words, **options):
        line = f"decode --listen 127.0.0.1:0 --metrics 127.0.0.1:0 --json {GEOMETRY} {flags}"
        daemon = start(line, *words, **options)
        assert daemon.address
        return daemon

    return start_decode
