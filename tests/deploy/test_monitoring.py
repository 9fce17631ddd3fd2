"""The alerts and the dashboard, against a Prometheus that scrapes the Compose file's daemons."""

import json
import math
import re
import shutil
import urllib.parse
from contextlib import ExitStack, closing

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from prometheus_client import CollectorRegistry

from kvxfer import TransferError
from kvxfer.control.remote import RemoteEndpoint
from kvxfer.errors import REASONS
from kvxfer.metrics import Metrics
from tests.daemon.processes import GEOMETRY, WORKLOAD, Daemon, get, until
from tests.deploy.support import DEPLOY, compose, output
from tests.engine_rig.network import only_loopback

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
EXPRESSIONS = QUERIES + [rule["expr"] for rule in RULES]
UNFILLED = "kvxfer_(?:nic|prefix)_"


@pytest.mark.slow
def test_promtool_accepts_the_configuration_and_every_alert_passes_its_test():
    output("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    output("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yml")
    tested = re.findall(r"alertname: (\w+)", (DEPLOY / "prometheus/alerts.test.yml").read_text())
    assert tested == [rule["alert"] for rule in RULES]


def test_grafanas_own_model_knows_every_key_of_the_dashboard():
    def leaves(value, path=()):
        if not isinstance(value, dict | list):
            return {(path, value)}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, each in items for leaf in leaves(each, (*path, key))}

    register_default_plugins()
    understood = json.loads(JSONEncoder().encode(Dashboard.from_json(DASHBOARD)))
    assert leaves(DASHBOARD) - leaves(understood) == set()


def test_every_outcome_that_they_name_exists():
    named = re.findall(r'outcome[=!~]+"(.*?)"', " ".join(EXPRESSIONS))
    assert {"ok"} < set("|".join(named).split("|")) <= {"ok", *REASONS}


def test_the_queries_of_nics_and_prefixes_name_real_metrics_and_labels():
    """Only RDMA and engines fill these, so the live pair cannot show it."""
    metrics = Metrics.of(registry := CollectorRegistry())
    metrics.nic_bytes.labels("sent", "mlx5_0"), metrics.nic_errors.labels("mlx5_0")
    metrics.prefixes.show()
    labels = {s.name: set(s.labels) for metric in registry.collect() for s in metric.samples}
    found = re.findall(rf"by \((.*?)\) \((?:\w+\()?({UNFILLED}\w+)", "\n".join(EXPRESSIONS))
    assert len(found) == sum(bool(re.search(UNFILLED, each)) for each in EXPRESSIONS) > 0
    for grouping, name in found:
        assert set(grouping.split(", ")) <= labels[name] | {"instance"}


@pytest.fixture
def live(tmp_path):
    """Compose's own commands and Prometheus's files, on loopback and with a small workload."""

    def on_loopback(text):
        return re.sub(r"\b(decode|prefill):(?=\d)", "127.0.0.1:", text)

    services = compose()
    shutil.copy(DEPLOY / "prometheus/alerts.yml", tmp_path)
    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace(": 5s", ": 500ms")
    (tmp_path / "prometheus.yml").write_text(on_loopback(config))
    with only_loopback(), ExitStack() as stack:
        line = f"--config.file={tmp_path}/prometheus.yml --storage.tsdb.path={tmp_path}/data"
        stack.enter_context(closing(Daemon(line, command=["prometheus"])))
        for name, small in ("decode", f"{GEOMETRY} --pool-size 1MiB"), ("prefill", WORKLOAD):
            env = services[name]["environment"] | {"KVXFER_SOCKET_DIR": str(tmp_path)}
            line = on_loopback(" ".join([*services[name]["command"], small]))
            daemon = stack.enter_context(closing(Daemon(line, env=env)))
        until(lambda: daemon.metric("kvxfer_transfers_total"))
        yield services


def ask(route, **parameters):
    code, text = get(f"http://127.0.0.1:9090/api/v1/{route}?{urllib.parse.urlencode(parameters)}")
    assert code == 200, (parameters, text)
    return json.loads(text)["data"]


def values(query):
    query = query.replace("$__rate_interval", "1m").replace("$instance", ".*")
    return [float(series["value"][1]) for series in ask("query", query=query)["result"]]


@pytest.mark.slow
def test_a_live_pair_fills_every_panel_and_raises_only_the_alert_that_it_earns(live):
    output(*live["decode"]["healthcheck"]["test"][1:])
    until(lambda: get("http://127.0.0.1:9090/-/ready")[0] == 200)
    until(lambda: values("sum(count_over_time(kvxfer_bytes_total[1m]) > bool 2)") == [2])

    def refused():
        with pytest.raises(TransferError, match="auth"):
            RemoteEndpoint("127.0.0.1:9882", "not the secret of that decode")
        return any(alert["state"] == "firing" for alert in ask("alerts")["alerts"])

    until(refused)
    for query in QUERIES:
        found = values(query)
        assert all(map(math.isfinite, found)) and bool(found) != bool(re.search(UNFILLED, query)), (
            query
        )
    variable = DASHBOARD["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert len(ask(f"label/{label}/values", **{"match[]": metric})) == 2

    assert [rule["alert"] for rule in RULES if values(rule["expr"])] == ["KvxferPeersRefused"]
    # A quiet alert might only have a name wrong.
    for rule in RULES:
        for selector in re.findall(r"(?:kvxfer_|up)\w*(?:{.*?})?", rule["expr"]):
            wanted = selector.replace('"tcp"', '"shm"')
            assert values(wanted) or "kvxfer_nic_" in selector, selector
