"""The commands of vllm.md and prefixes.md, as they are written, with their default ports."""

import os
import re
import shlex

import pytest

from kvxfer.bench.ttft.servers import Server
from tests.engine_rig.network import only_loopback
from tests.vllm_rig import servers
from tests.vllm_rig.requests import Counts, alone, ask, close_to, completion

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def first_commands(page, port, tmp_path):
    """As a server that is healthy once `port` is."""
    # Our `vllm` adds only what it takes to run on a CPU.
    flags = shlex.join(map(str, servers.CPU_FLAGS))
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {servers.VENV}/bin/vllm "$@" {flags}\n')
    (tmp_path / "vllm").chmod(0o755)
    script = re.search(r"```bash\n(.*?)```", (servers.ROOT / "docs" / page).read_text(), re.S)[1]
    script = script.replace("MODEL", str(servers.tiny("dense"))) + "wait"
    path = os.pathsep.join([str(tmp_path), str(servers.VENV / "bin"), os.environ["PATH"]])
    environment = servers.CPU_ENVIRONMENT | {"PATH": path}
    return Server(["bash", "-c", script], port, tmp_path / "all.log", environment)


def test_the_first_commands_start_and_serve(tmp_path):
    with only_loopback(), first_commands("vllm.md", 8000, tmp_path) as router:
        decode = Server([], 8200, log := router.log, {})
        router.wait()
        for _ in ("in turn", "together"):
            expected, counts = alone(decode, body := completion(100)), Counts(decode)
            assert ask(router, body) == expected
            assert (counts.loaded, counts.computed) == (99, 1)
    # Once for each side, in vLLM's own format.
    line = r"\(Worker pid=\d+\) INFO [\d-]+ [\d:]+ \[\w+\.py:\d+\] shm with .*passed a test copy"
    assert len(re.findall(line, log.read_text())) == 2


def test_two_replicas_share_with_the_default_settings(tmp_path):
    with only_loopback(), first_commands("prefixes.md", 8101, tmp_path) as holder:
        fetcher = Server([], 8102, holder.log, {})
        fetcher.process = holder.process
        counts, _ = Counts(fetcher.wait()), holder.wait()

        def fetched():
            """A try may come before the link, or on a loaded host run out of time."""
            assert ask(holder, body := completion(100)) == close_to(ask(fetcher, body))
            return counts.loaded

        assert servers.wait_until(fetched, "a prefix is fetched", 120) == 96
