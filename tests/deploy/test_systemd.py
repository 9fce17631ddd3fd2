import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvxfer.daemon.node import parse_size
from tests.deploy.support import DEPLOY, settings_of

UNIT = (DEPLOY / "systemd/kvxfer@.service").read_text()


def values(key):
    return re.findall(rf"^{key}=(.*)", UNIT, re.M)


@pytest.mark.slow
def test_systemd_has_no_complaint(tmp_path):
    installed = UNIT.replace("/opt/kvxfer/bin", str(Path(sys.executable).parent))
    (tmp_path / "kvxfer@.service").write_text(installed)
    units = [tmp_path / f"kvxfer@{role}.service" for role in ("decode", "prefill")]
    done = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", *units], capture_output=True, text=True
    )
    # An unknown key is only a warning.
    assert (done.returncode, "kvxfer" in done.stderr) == (0, False), done.stderr


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_each_daemon_accepts_its_settings_and_writes_only_where_it_may(role):
    line = values("ExecStart")[0].replace("%i", role).replace("/etc/kvxfer", "systemd")
    env = dict(each.split("=") for each in values("Environment"))
    settings = settings_of(shlex.split(line)[1:], env)
    assert (
        settings.socket.parent
        == Path(settings.socket_dir)
        == Path("/run", *values("RuntimeDirectory"))
    )
    assert settings.secret_file == Path("/etc/kvxfer/secret")
    assert settings.drain_timeout < int(*values("TimeoutStopSec"))
    assert parse_size(settings.pool_size) > 0
