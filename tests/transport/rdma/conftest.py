import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import endpoints
from tests.transport.rdma.fakes import Sysfs, Verbs

IN_GUEST = os.path.exists("/sys/class/net/fabric/brif/port1")
if IN_GUEST:  # at collection, as endpoints fork from a server that the first test starts
    library = Path(tempfile.mkdtemp(), "stand_in.so")
    source = Path(__file__).with_name("stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    os.environ["LD_PRELOAD"] = str(library)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    return Sysfs(tmp_path, monkeypatch)


@pytest.fixture
def verbs(monkeypatch):
    return Verbs(monkeypatch)


@pytest.fixture
def fabric():
    if not IN_GUEST:
        pytest.skip("needs the two devices of scripts/with-softroce")
    with endpoints.Cluster(endpoints.Path("rdma")) as cluster:
        yield cluster
