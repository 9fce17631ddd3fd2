import sys

import pytest

from kvxfer.daemon.ranks import rank_addresses
from tests.daemon.processes import (
    GEOMETRY,
    ITERATION_BYTES,
    WORKLOAD,
    free_port,
    get,
    report,
    until,
)


def test_ports_count_up_from_each_hosts_first():
    assert rank_addresses(["a:7000", "[::1]:80"], 4) == ["a:7000", "a:7001", "[::1]:80", "[::1]:81"]
    with pytest.raises(ValueError, match="2 addresses, but decode has 1 ranks"):
        rank_addresses(["a:1", "b:1"], 1)


def test_both_daemons_run_under_torchrun(start):
    def torchrun(ranks):
        launcher = f"-m torch.distributed.run --master-port {free_port()} --nproc-per-node {ranks}"
        return [sys.executable, *launcher.split(), "-m", "kvxfer"]

    port, metrics = free_port(2), free_port(2)
    decode = start(
        f"decode --tp 2 --once --listen 127.0.0.1:{port} --metrics 127.0.0.1:{metrics} {GEOMETRY}",
        command=torchrun(2),
    )
    for rank in range(2):
        until(lambda rank=rank: get(f"http://127.0.0.1:{metrics + rank}/readyz")[0] == 200)
    line = f"prefill --tp 4 --layout NHD --to 127.0.0.1:{port} {WORKLOAD}"
    result = report(line, command=torchrun(4))
    assert (result["bytes"], result["verified"]) == (3 * ITERATION_BYTES, True)
    assert (result["config"]["tp"], result["decode"]["tp"]) == (4, 2)
    assert decode.wait() == 0, decode.stderr


def test_a_killed_rank_ends_the_others_and_leaks_no_block(start, start_decode):
    decode = start_decode("--max_block_num 10")
    line = f"prefill --to {decode.address} {WORKLOAD} --duration 100"
    ranks = [start(line, env={"RANK": str(n), "WORLD_SIZE": "2"}) for n in range(2)]
    until(lambda: decode.metric("kvxfer_transfers_total", outcome="ok"))
    ranks[1].process.kill()
    assert ranks[0].wait() == 1
    assert "Traceback" not in ranks[0].stderr
    until(lambda: decode.metric("kvxfer_free_blocks") == 10)
