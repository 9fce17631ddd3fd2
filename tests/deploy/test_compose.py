from pathlib import Path

import pytest
import yaml

from tests.deploy.support import DEPLOY, compose, port_of, settings_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("files", "device"), [((), "auto"), (("gpu.yaml",), "cuda")])
def test_the_daemons_find_each_other_and_prometheus_finds_both(files, device):
    services = compose(*files)
    daemons = {
        name: settings_of(services[name]["command"], services[name]["environment"])
        for name in ("decode", "prefill")
    }
    assert daemons["prefill"].to == f"decode:{port_of(daemons['decode'].listen)}"
    for name, settings in daemons.items():
        assert settings.device == device
        assert [str(settings.socket_dir)] == [each["target"] for each in services[name]["volumes"]]
        assert settings.drain_timeout < int(services[name]["stop_grace_period"].removesuffix("s"))
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    targets = [f"{name}:{port_of(settings.metrics)}" for name, settings in daemons.items()]
    assert job["static_configs"] == [{"targets": targets}]


def test_its_files_exist_and_it_publishes_on_loopback_only():
    for service in compose().values():
        if build := service.get("build"):
            assert Path(build["context"], build["dockerfile"]).is_file()
        for volume in service["volumes"]:
            assert volume["type"] != "bind" or Path(volume["source"]).exists()
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
