from contextlib import ExitStack

import pytest

from tests.compatibility.builds import Build
from tests.compatibility.released import RELEASES, ROOT, tree


@pytest.fixture(scope="package")
def running():
    """A process for each build. They serve all tests, as a start is slow under emulation."""
    folders = {"current": ROOT} | {release: tree(release) for release in RELEASES}
    with ExitStack() as stack:
        yield {name: stack.enter_context(Build(folder)) for name, folder in folders.items()}


@pytest.fixture
def builds(running):
    yield running
    for build in running.values():
        build.close_ends()


@pytest.fixture(
    params=[way for old in RELEASES for way in ((old, "current"), ("current", old))],
    ids="-to-".join,
)
def direction(request):
    """Names the build that sends, and the one that receives."""
    return request.param


@pytest.fixture
def sides(builds, direction):
    return [builds[name] for name in direction]
