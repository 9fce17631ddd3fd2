"""The daemons in two network namespaces joined by a cable, each with its own /tmp."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.daemon.processes import (
    GEOMETRY,
    ITERATION_BYTES,
    KVXFER,
    SECRET,
    WORKLOAD,
    report,
    until,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    """For each host, the words that run a command on it. A user namespace spares us root."""
    with contextlib.ExitStack() as stack:

        def hold(*command):
            process = stack.enter_context(
                subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE)
            )
            until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "cat\n", 10)
            enter = f"nsenter --target {process.pid} --user --net --preserve-credentials"
            return process.pid, enter.split()

        def ip(host, *lines):
            subprocess.run(
                [*host, "ip", "-batch", "-"], input="\n".join(lines).encode(), check=True
            )

        _, first = hold("unshare", "--user", "--map-root-user", "--net")
        pid, second = hold(*first, "unshare", "--net")
        ip(first, f"link add cable type veth peer name cable netns {pid}")
        for number, host in enumerate([first, second], 1):
            ip(
                host,
                f"address add 192.0.2.{number}/24 dev cable",
                "link set cable up",
                "link set lo up",
            )
        yield first, second


def test_two_hosts_choose_tcp_and_need_only_an_address_and_a_secret(hosts, start, tmp_path_factory):
    def on(host):
        env = {"KVXFER_SECRET": SECRET, "TMPDIR": str(tmp_path_factory.mktemp("host"))}
        return {"command": [*host, *KVXFER], "env": env}

    decode = start(f"decode --listen 0.0.0.0:9882 --once --json {GEOMETRY}", **on(hosts[0]))
    result = report(f"prefill --to 192.0.2.1:9882 --pattern scattered {WORKLOAD}", **on(hosts[1]))
    assert (result["transport"], result["verified"]) == ("tcp", True)
    assert "shm" in result["why"]
    assert result["bytes"] == decode.report()["bytes"] == 3 * ITERATION_BYTES
