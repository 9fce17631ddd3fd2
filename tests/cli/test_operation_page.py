"""docs/operation.md keeps up with the settings and the metrics."""

import re
from dataclasses import fields

from prometheus_client import CollectorRegistry

from kvxfer.cli.options import read_config, resolve
from kvxfer.daemon.settings import DecodeSettings, LoopbackSettings, PrefillSettings
from kvxfer.metrics import Metrics
from tests.daemon.processes import ROOT

PAGE = (ROOT / "docs" / "operation.md").read_text()


def first_column(pattern):
    cells = [line.split("|")[1] for line in PAGE.splitlines() if line.startswith("|")]
    return set(re.findall(pattern, " ".join(cells)))


def test_it_lists_every_flag_and_no_other():
    groups = DecodeSettings, PrefillSettings, LoopbackSettings
    flags = {field.name.replace("_", "-") for group in groups for field in fields(group)}
    assert first_column(r"`--([\w-]+)`") == flags


def test_it_lists_every_metric_of_the_library():
    metrics = Metrics.of(CollectorRegistry()).describe()
    names = {metric.name + "_total" * (metric.type == "counter") for metric in metrics}
    assert names <= first_column(r"`(kvxfer_\w+)`")


def test_its_settings_file_is_valid(tmp_path):
    path = tmp_path / "kvxfer.toml"
    path.write_text(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    assert resolve(DecodeSettings, {}, read_config(path, "decode")).pool_size == "20GiB"
    assert resolve(PrefillSettings, {}, read_config(path, "prefill")).to == "decode-host:9882"
