"""What the doctor makes of hardware that this machine lacks."""

import resource

import pytest

from kvxfer.doctor import gpus, memory, nics
from kvxfer.settings import EndpointSettings
from kvxfer.transport.rdma import library
from tests.transport.rdma.fakes import V2, Sysfs


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    return Sysfs(tmp_path, monkeypatch)


def statuses(findings):
    return {finding.name: finding.status for finding in findings}


def ports(**settings):
    given = EndpointSettings(**settings)
    return statuses(nics.check_ports(given, nics.rdma_wanted(given)))


def test_a_bad_port_fails_only_if_named_or_if_no_other_will_do(sysfs):
    sysfs.nic("down", up=False)
    assert ports() == {"nics": "warn", "nic down": "skip"}
    assert ports(transport="rdma")["nics"] == "fail"
    assert ports(transport="tcp")["nics"] == "skip"
    sysfs.nic("bare", {0: ("::", V2)})
    assert ports()["nic bare"] == "fail"
    sysfs.nic("good")
    sysfs.nic("local", {0: ("fe80::1", V2)})
    assert ports() == {
        "nic bare": "warn",
        "nic down": "skip",
        "nic good": "ok",
        "nic local": "warn",
    }
    assert ports(nics="good,down") == {
        "nic bare": "skip",
        "nic down": "fail",
        "nic good": "ok",
        "nic local": "ok",
    }
    assert ports(nics="good", gid_index=7)["nic good"] == "fail"
    assert ports(nics="typo")["nics"] == "fail"


def test_each_gpu_is_shown_with_its_nearest_nics(sysfs):
    near = sysfs.gpu("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0")
    far = sysfs.gpu("pci0000:80/0000:80:01.0/0000:81:00.0", numa=1)
    sysfs.nic("mlx5_0", pci="pci0000:00/0000:00:01.0/0000:01:00.0/0000:03:00.0")
    first, second = nics.check_distances(EndpointSettings(), [near, far], True)
    assert (first.status, first.detail) == ("ok", "mlx5_0 (same PCIe switch)")
    assert (second.status, second.detail) == ("warn", "mlx5_0 (far or unknown)")


def test_one_way_to_gpu_memory_is_enough_unless_another_is_named(sysfs):
    def ways(error, rdma=True, **settings):
        found = gpus.Gpus(chosen=0, dmabuf_error=error)
        return [
            each.status for each in gpus.check_gpudirect(found, EndpointSettings(**settings), rdma)
        ]

    assert ways("") == ["ok", "skip"]
    assert ways("", gpu_memory="peermem") == ["ok", "fail"]
    assert ways("none") == ["warn", "warn"]
    assert ways("none", rdma=False) == ways("none", gpu_memory="staged") == ["skip", "skip"]
    (sysfs.root / "module/nvidia_peermem").mkdir(parents=True)
    assert ways("none") == ["skip", "ok"]
    assert ways("none", gpu_memory="dmabuf") == ["fail", "ok"]


def test_nvrtc_is_needed_only_with_a_gpu():
    def nvrtc(chosen):
        found = gpus.Gpus(chosen=chosen, nvrtc_error="missing")
        return statuses(gpus.check_gpus(found, EndpointSettings()))["nvrtc"]

    assert (nvrtc(None), nvrtc(0)) == ("skip", "fail")


def test_a_missing_pyverbs_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(library, "system_package", lambda: None)
    monkeypatch.setattr(nics, "pyverbs", library._adopt_system_package)
    found = nics.check_pyverbs(True)
    assert (found.status, found.fix) == ("fail", "run `kvxfer install-pyverbs`")
    assert nics.check_pyverbs(False).status == "skip"


def test_a_memlock_limit_matters_only_to_rdma(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**23, 2**23))
    monkeypatch.setattr(memory, "_may_lock_anything", lambda: False)
    found = memory.check_memlock(True)
    assert (found.status, found.detail[:6]) == ("warn", "8 MiB;")
    assert memory.check_memlock(False).status == "skip"
