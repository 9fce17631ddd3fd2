"""Which tiers of tests can run here.

With `--all`, the slow tier runs, and any skip but a GPU test's is a failure.
"""

import ctypes
import signal
from pathlib import Path

import pytest

from tests.harness.endpoints import PATHS, Cluster


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tier too; a skip fails")
    parser.addoption("--lengthy", action="store_true", help="also the tests of minutes each")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--lengthy"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("lengthy")])
        items[:] = [x for x in items if not x.get_closest_marker("lengthy")]


def pytest_configure():
    # A script's background job ignores SIGINT, and so would the commands that tests interrupt.
    # A handler, unlike that setting, is not inherited.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("rdma") and not any(Path("/sys/class/infiniband").glob("*")):
        pytest.skip("needs an RDMA device: `scripts/test --all` runs it on Soft-RoCE")
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: `scripts/test --all` runs it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--all") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --all: {report.longrepr}"
    return report


@pytest.fixture(params=PATHS)
def cluster(request):
    """Runs the test once on each transport."""
    with Cluster(request.param) as cluster:
        yield cluster
