"""The manual's tables keep up with the code."""

import re
from typing import get_args

import msgspec
from prometheus_client import CollectorRegistry

import kvxfer.cli.app  # noqa: F401  (its commands declare the keys of a file)
from kvxfer import Network
from kvxfer.errors import REASONS
from kvxfer.integrations.sglang.settings import Settings as SglangSettings
from kvxfer.metrics import Metrics
from kvxfer.protocol.messages import AnyMessage
from kvxfer.util.config import flag_fields, read_config, resolve
from kvxfer.workload.settings import DecodeRunSettings, LoopbackSettings, PrefillRunSettings
from tests.docs.pages import ROOT, code_blocks, first_column, read, rows, section


def test_every_flag_and_no_other():
    groups = DecodeRunSettings, PrefillRunSettings, LoopbackSettings
    flags = {field.name.replace("_", "-") for group in groups for field in flag_fields(group)}
    assert first_column(read("operation.md") + read("load-generator.md"), r"`--([\w-]+)`") == flags


def test_the_settings_file_is_valid(tmp_path):
    path = tmp_path / "kvxfer.toml"
    path.write_text(code_blocks(read("operation.md"), "toml")[0])
    assert resolve(DecodeRunSettings, {}, read_config(path, "decode")).pool_size == "20GiB"
    assert resolve(PrefillRunSettings, {}, read_config(path, "prefill")).to == "decode-host:9882"


def test_sglangs_settings():
    names = {field.name for field in flag_fields(SglangSettings)}
    listed = first_column(section("sglang.md", "Settings").split("\n\n")[1], r"`(\w+)`")
    assert listed <= names == listed | {field.name for field in flag_fields(Network)}


def test_every_metric_of_the_library():
    (metrics := Metrics.of(CollectorRegistry())).prefixes.show()
    names = {metric.name + "_total" * (metric.type == "counter") for metric in metrics.describe()}
    assert names <= first_column(read("monitoring.md"), r"`(kvxfer_\w+)`")
    outcomes = section("prefixes.md", "When no fetch is made, or one fails")
    assert first_column(outcomes, r"`(\w+)`") == set(metrics.prefixes.LOOKUPS)


def test_every_logger_and_no_other():
    used = set()
    for path in (ROOT / "kvxfer").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in re.findall(r'getLogger\((__name__|"kvxfer[\w.]*")\)', path.read_text()):
            used.add(module if name == "__name__" else name.strip('"'))

    listed = first_column(section("monitoring.md", "Logs"), r"`(kvxfer[\w.]*)`")
    parents = {name for name in listed if name != "kvxfer"}
    assert listed == {next((p for p in parents if n.startswith(f"{p}.")), n) for n in used}


def test_every_reason_and_whether_it_is_retryable():
    listed = rows(section("failures.md", "Reasons"))[2:]
    assert {reason.strip("`"): retryable == "yes" for reason, retryable, _ in listed} == REASONS


def test_every_message_and_its_fields():
    page = read("protocol.md")
    described = first_column(section("protocol.md", "Messages"), r"`(\w+)`") | {"hello"}
    assert described == {kind.__struct_config__.tag for kind in get_args(AnyMessage)}
    for kind in get_args(AnyMessage):
        names = [field.encode_name for field in msgspec.structs.fields(kind)]
        assert [name for name in names if f"`{name}`" not in page] == []
