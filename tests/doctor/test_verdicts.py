"""What the doctor makes of hardware that this machine lacks."""

import resource

import pytest

from kvxfer import CacheSpec, KVCache, Sender, SetupError
from kvxfer.doctor import gpus, memory, nics
from kvxfer.settings import EndpointSettings
from kvxfer.transport.rdma import library
from tests.transport.rdma.fakes import V2, Sysfs


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(nics, "open_error", lambda port: "foreign" * (port.name == "foreign"))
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


def with_driver(sysfs, name, driver, abi="1"):
    sysfs.nic(name, pci=f"pci0000:00/{name}")
    (sysfs.root / f"class/infiniband/{name}/device/driver").symlink_to(sysfs.root / driver)
    (folder := sysfs.root / "class/infiniband_verbs/uverbs0").mkdir(parents=True, exist_ok=True)
    (folder / "ibdev").write_text(name)
    (folder / "abi_version").write_text(abi)
    return folder


def test_a_nic_that_a_pod_was_not_given_is_no_fault(sysfs):
    sysfs.nic("foreign")
    assert ports() == {"nic foreign": "fail"}
    sysfs.nic("own")
    assert ports() == {"nic foreign": "skip", "nic own": "ok"}


def test_efa_is_named_as_unsupported_and_tcp_is_used(sysfs):
    with_driver(sysfs, "rdmap0s6", "efa")
    assert not nics.rdma_wanted(EndpointSettings())
    (found,) = nics.check_ports(EndpointSettings(), False)
    assert found.status == "warn"
    assert "AWS EFA" in found.detail and "tcp will be used" in found.detail
    assert ports(transport="rdma") == {"nic rdmap0s6": "fail"}
    cache = KVCache.allocate(CacheSpec(1, 1, 8, 4, "uint8"), 4)
    with pytest.raises(SetupError, match="rdmap0s6: it is an AWS EFA device"):
        Sender(cache, transport="rdma")


def test_a_broadcom_nic_is_told_the_rdma_core_that_it_needs(sysfs, monkeypatch):
    def verdict(release):
        monkeypatch.setattr(nics, "rdma_core_release", lambda: release)
        return list(nics.check_ports(EndpointSettings(), True))[-1]

    verbs = with_driver(sysfs, "foreign", "bnxt_en")
    assert (verdict(50).status, verdict(63).status) == ("warn", "ok")
    assert "needs rdma-core 63, and 50 is loaded" in verdict(50).detail
    (verbs / "abi_version").write_text("6")
    assert "libbnxt_re" in verdict(63).fix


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
