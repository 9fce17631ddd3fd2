"""docs/operation.md keeps up with the settings and the metrics."""

import re

from prometheus_client import CollectorRegistry

import kvxfer.cli.app  # noqa: F401  (its commands declare the keys of a file)
from kvxfer.cli.options import flag_fields, read_config, resolve
from kvxfer.metrics import Metrics
from kvxfer.workload.settings import DecodeRunSettings, LoopbackSettings, PrefillRunSettings
from tests.daemon.processes import ROOT

PAGE = (ROOT / "docs" / "operation.md").read_text()


def first_column(pattern):
    cells = [line.split("|")[1] for line in PAGE.splitlines() if line.startswith("|")]
    return set(re.findall(pattern, " ".join(cells)))


def test_it_lists_every_flag_and_no_other():
    groups = DecodeRunSettings, PrefillRunSettings, LoopbackSettings
    flags = {field.name.replace("_", "-") for group in groups for field in flag_fields(group)}
    assert first_column(r"`--([\w-]+)`") == flags


def test_it_lists_every_metric_of_the_library():
    metrics = Metrics.of(CollectorRegistry()).describe()
    names = {metric.name + "_total" * (metric.type == "counter") for metric in metrics}
    assert names <= first_column(r"`(kvxfer_\w+)`")


def test_its_settings_file_is_valid(tmp_path):
    path = tmp_path / "kvxfer.toml"
    path.write_text(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    assert resolve(DecodeRunSettings, {}, read_config(path, "decode")).pool_size == "20GiB"
    assert resolve(PrefillRunSettings, {}, read_config(path, "prefill")).to == "decode-host:9882"
