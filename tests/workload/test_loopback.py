import json
import signal

import psutil
import pytest

from tests.daemon.processes import (
    GEOMETRY,
    ITERATION_BYTES,
    WORKLOAD,
    error_of,
    patched,
    report,
    run,
    until,
)

SMALL = f"loopback {GEOMETRY} {WORKLOAD}"


@pytest.mark.parametrize(
    ("transport", "device", "pattern"),
    [
        ("shm", "cpu", "contiguous"),
        ("tcp", "cpu", "scattered"),
        pytest.param("cuda-ipc", "cuda", "contiguous", marks=pytest.mark.gpu),
        pytest.param("cuda-ipc", "cuda", "scattered", marks=pytest.mark.gpu),
        pytest.param("tcp", "cuda", "scattered", marks=pytest.mark.gpu),
    ],
)
def test_the_reference_workload_is_the_default(transport, device, pattern):
    flags = f"--transport {transport} --device {device} --pattern {pattern}"
    result = report(f"loopback {flags} --warmup_iters 0 --benchmark_iters 2")
    assert (result["transport"], result["device"], result["verified"]) == (transport, device, True)
    assert (result["iterations"], result["bytes"]) == (2, 2 * 519_700_480)
    assert result["gb_per_s"] == pytest.approx(result["bytes"] / result["seconds"] / 1e9)
    assert result["gib_per_s"] == pytest.approx(result["bytes"] / result["seconds"] / 2**30)
    assert result["latency_ms"]["mean"] == pytest.approx(result["seconds"] / 2 * 1e3)


@pytest.mark.rdma
def test_the_workload_runs_over_rdma():
    result = report(f"{SMALL} --transport rdma --pattern scattered --decode-block-size 16")
    assert (result["transport"], result["verified"]) == ("rdma", True)
    assert result["bytes"] == 3 * ITERATION_BYTES


def test_the_report_names_the_transport_and_why_and_needs_no_torch():
    done = run(SMALL, command=patched("import sys; sys.modules['torch'] = None"))
    assert done.returncode == 0, done.stderr
    rows = {line[:15].strip(): line[15:].strip() for line in done.stdout.splitlines()}
    assert (rows["Transport"], rows["Iterations"]) == ("shm", "3")
    assert rows["Total bytes"].startswith(f"{3 * ITERATION_BYTES:,}")
    assert rows["Chosen because"] and "GiB/s" in rows["Throughput"] and "p99" in rows["Latency"]


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("--prefill-tp 4 --decode-tp 2 --transport shm", 1),
        ("--prefill-tp 2 --decode-tp 8 --transport tcp --pattern scattered", 2),  # shared heads
        ("--prefill-layout NHD --decode-block-size 64 --checksum", 1),
        ("--decode-layout NHD --decode-block-size 3 --transport tcp --cache_dtype float16", 1),
        ("--max_block_num 5", 1),  # one request at a time
        ("--no-scales --cache_dtype uint8", 16 / 36),
        pytest.param("--device gpu --prefill-tp 2 --decode-block-size 3", 1, marks=pytest.mark.gpu),
    ],
)
def test_any_shape_is_checked_by_any_other(flags, share):
    result = report(f"{SMALL} {flags}")
    assert (result["bytes"], result["verified"]) == (round(3 * ITERATION_BYTES * share), True)


def test_one_wrong_bit_at_decode_fails_the_run():
    damage = """
from kvxfer.workload.pattern import Pattern
check = Pattern.check
def damaged(self, id, blocks, num_tokens, after):
    after()
    self._pools[2, "v_scale"][blocks[-1], -1, -1] ^= 1
    return check(self, id, blocks, num_tokens)
Pattern.check = damaged
"""
    done = run(f"{SMALL} --json", command=patched(damage))
    assert (done.returncode, json.loads(done.stdout)["verified"]) == (1, False)
    assert "v_scale of layer 2" in done.stderr


def test_a_throughput_below_the_minimum_sets_the_exit_status():
    done = run(f"{SMALL} --json --min-gb-per-s 100000")
    assert (done.returncode, json.loads(done.stdout)["verified"]) == (1, True)
    assert "below --min-gb-per-s 100000" in done.stderr


def test_a_long_run_shows_progress_and_reports_when_interrupted(start):
    loopback = start(f"{SMALL} --json --duration 100")
    loopback.logged(r"% done: \d+ iterations at")
    loopback.process.send_signal(signal.SIGINT)
    result = loopback.report()
    assert result["bytes"] == result["iterations"] * ITERATION_BYTES > 0


@pytest.mark.parametrize("victim", ["parent", "child"])
def test_no_process_outlives_a_killed_one(start, victim):
    loopback = start(f"{SMALL} --duration 100")
    parent = psutil.Process(loopback.process.pid)
    until(lambda: len(parent.children()) == 2)
    children = parent.children()
    (parent if victim == "parent" else children[0]).kill()
    assert loopback.wait() != 0

    def ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(ended, children)))
    assert "Traceback" not in loopback.stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--max_block_num 4", "pool of 4 blocks is too small for one request of 5"),
        ("--decode-tp 3", "tp_size=3 cannot split num_kv_heads=4"),
        ("--prefill-tp 3", "tp_size=3 cannot split num_kv_heads=4"),
        ("--device tpu", "'tpu'"),
        ("--device cuda:99", "cuda:99"),
        ("--transport cuda-ipc", "cuda-ipc"),
        ("--transport rdma --nics nic_that_is_not", "rdma"),
        ("--prompt hello", "needs --model"),
        ("--trace no/such/folder.json", "no/such/folder.json"),
        ("--secret-file no/such/secret", "no/such/secret"),
    ],
)
def test_bad_input_gets_one_message_that_names_it(flags, named):
    assert named.lower() in error_of(run(f"{SMALL} {flags}")).lower()
