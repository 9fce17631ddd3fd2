"""kvxfer inside somebody else's program: each test runs for an embedded and an attached one."""

import pytest

from tests.attached.services import Services
from tests.harness.endpoints import Cluster, Path
from tests.host.programs import Rig


@pytest.fixture(scope="module")
def _daemons(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("sockets")) as services:
        services.start_both("--transport shm --device cpu")
        yield services


@pytest.fixture(params=["embedded", "attached"])
def rig(request):
    transport = "tcp" if request.param == "tcp" else "shm"
    daemons = request.getfixturevalue("_daemons") if request.param == "attached" else None
    with Cluster(Path(transport)) as cluster:
        yield Rig(cluster, daemons)
    if daemons:
        daemons.until_empty()
