import pytest

from tests.transport.rdma.fakes import Sysfs, Verbs


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    return Sysfs(tmp_path, monkeypatch)


@pytest.fixture
def verbs(monkeypatch):
    return Verbs(monkeypatch)
