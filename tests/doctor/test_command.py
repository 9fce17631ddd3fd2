"""`kvxfer doctor` as its users run it."""

import json
import socket
from contextlib import closing

import pytest

from kvxfer import CacheSpec, KVCache, Receiver
from tests.daemon.processes import (
    GEOMETRY,
    SECRET,
    TOKEN_BYTES,
    Daemon,
    error_of,
    free_port,
    patched,
    run,
)

# Whatever this machine has, these tests see a host with no RDMA device.
NO_NICS = "from kvxfer.transport.rdma import ports; ports.SYSFS /= 'nothing'"


def doctor(flags="", *words, code=NO_NICS, **env):
    """Return the checks by name."""
    done = run(f"doctor --json {flags}", *words, command=patched(code), env=env)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    checks = {check["name"]: check for check in result["checks"]}
    assert done.returncode == (not result["ok"]) == bool(named("fail", checks)), done.stderr
    for check in checks.values():
        assert bool(check["fix"]) == (check["status"] in ("warn", "fail")), check
    return checks


def named(status, checks):
    return {name for name, check in checks.items() if check["status"] == status}


def start_decode(flags="", *words):
    return closing(Daemon(f"decode --listen 127.0.0.1:0 {GEOMETRY} {flags}", *words))


def test_a_plain_host_passes_with_a_real_write_on_what_it_has():
    done = run("doctor", command=patched(NO_NICS))
    assert (done.returncode, done.stderr) == (0, "")
    for start in "ok    write shm", "ok    write tcp", "skip  write rdma", "skip  write cuda-ipc":
        assert f"\n{start} " in done.stdout
    assert done.stdout.endswith(" 0 warn, 0 fail\n")


@pytest.mark.parametrize(
    ("flags", "failed", "fix"),
    [
        ("--transport rdma", "nics", "/dev/infiniband"),
        ("--nics mlx5_9", "nics", "/dev/infiniband"),
        ("--device cuda:99 --transport tcp", "gpu", "nvidia-smi"),
        ("--socket-dir /no/such/folder", "shared memory", "--socket-dir"),
    ],
)
def test_what_is_named_and_absent_fails_with_its_fix(flags, failed, fix):
    checks = doctor(flags)
    assert named("fail", checks) - {"pyverbs"} == {failed}
    assert fix in checks[failed]["fix"]


def test_wrong_bytes_fail():
    never_filled = "from kvxfer.workload.pattern import Pattern; Pattern.fill = lambda *_: None"
    with start_decode() as decode:
        checks = doctor(f"--transport tcp --to {decode.address}", code=never_filled)
    assert named("fail", checks) == {"write tcp", "decode tcp"}
    assert "is not what was sent" in checks["decode tcp"]["detail"]


def test_it_writes_to_a_running_decode_with_that_daemons_own_file(tmp_path):
    (secret := tmp_path / "secret").write_text(SECRET)
    config = tmp_path / "kvxfer.toml"
    config.write_text(f"secret-file = '{secret}'\ndata-port = {free_port()}\nnum-layers = 3\n")
    with start_decode("--metrics 127.0.0.1:0 --config", config) as decode:
        checks = doctor(f"--to {decode.address} --config", config)
        assert not named("fail", checks)
        for transport in "shm", "tcp":
            assert checks[f"decode {transport}"]["status"] == "ok"
            assert decode.metric("kvxfer_bytes_total", transport=transport) == 8 * TOKEN_BYTES
        assert decode.metric("kvxfer_free_blocks") == decode.metric("kvxfer_pool_blocks")

        checks = doctor(f"--to {decode.address} --transport tcp", KVXFER_SECRET=SECRET.upper())
        assert named("fail", checks) == {"decode"}
        assert "same secret" in checks["decode"]["fix"]


@pytest.mark.parametrize(
    ("flags", "why"),
    [("--transport tcp", "it was set to tcp"), ("--socket-dir {}", "on another host")],
)
def test_a_transport_that_decode_cannot_share_fails_only_if_named(flags, why, tmp_path):
    with start_decode(flags.format(tmp_path)) as decode:
        checks = doctor(f"--to {decode.address}")
        assert (checks["decode shm"]["status"], checks["decode tcp"]["status"]) == ("skip", "ok")
        checks = doctor(f"--to {decode.address} --transport shm")
    assert named("fail", checks) == {"decode shm"}
    assert why in checks["decode shm"]["detail"]


def test_no_transport_in_common_fails(tmp_path):
    with start_decode("--transport shm --socket-dir", tmp_path) as decode:
        assert named("fail", doctor(f"--to {decode.address}")) == {"decode transport"}


def test_an_engines_blocks_are_left_alone():
    cache = KVCache.allocate(CacheSpec(2, 2, 16, 8, "float16"), 4)
    with Receiver(cache) as receiver:
        checks = doctor(f"--to {receiver.address}")
    assert {"decode shm", "decode tcp"} <= named("ok", checks)
    assert not cache.memory.array(0, "k").any()


def test_a_decode_that_is_not_there_fails():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        flags = f"--to 127.0.0.1:{taken.getsockname()[1]} --connect-timeout 0.5"
        checks = doctor(f"{flags} --transport rdma")
    assert "--listen" in checks["decode"]["fix"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to nowhere", "'nowhere' is not an address"),
        ("--certify", "give its address as --to"),
        ("--device tpu", "not 'tpu'"),
        ("--transport cuda-ipc", "not --device cpu"),
        ("--secret-file /no/such/file", "/no/such/file"),
    ],
)
def test_a_bad_setting_is_refused_before_any_check(flags, message):
    assert message in error_of(run(f"doctor {flags}"))


def test_help_needs_nothing_heavy():
    block = "import sys; sys.modules.update(torch=None, zmq=None, numpy=None)"
    done = run("doctor --help", command=patched(block))
    assert (done.returncode, "--to" in done.stdout) == (0, True), done.stderr


@pytest.mark.rdma
def test_it_finds_the_ports_and_writes_over_them():
    checks = doctor("--transport rdma", code="")
    assert not named("fail", checks), checks
    nics = [check for name, check in checks.items() if name.startswith("nic ")]
    assert any("ACTIVE" in nic["detail"] and "GID" in nic["detail"] for nic in nics)
    assert "verified" in checks["write rdma"]["detail"]


NO_FENCE = """
from kvxfer.transport.rdma.probe import Candidate
kept = []
Candidate.close = lambda self: kept.append(self)
"""


ONLY_THE_FENCE = """
from kvxfer.doctor import certify
certify._pairs = certify._visibility = certify._speed = lambda trial: ()
"""


def certify(report, at_decode="", at_doctor=""):
    flags = f"decode --listen 127.0.0.1:0 {GEOMETRY} --max-block-num 64 --nics rxe1"
    command = patched(at_decode)
    with closing(Daemon(flags, command=command, env={"KVXFER_SECRET": SECRET})) as decode:
        flags = f"--to {decode.address} --certify --report {report}"
        return doctor(flags, code=at_doctor, KVXFER_SECRET=SECRET)


@pytest.mark.rdma
@pytest.mark.timeout(400)
def test_certify_passes_and_writes_a_report_with_no_secret(tmp_path):
    checks = certify(report := tmp_path / "report.json")
    assert {f"certify {n}" for n in ("rxe0", "rxe1", "visible", "fence")} <= named("ok", checks)
    assert checks["certify rxe0"]["figures"]["bytes from rxe0 to rxe1"] > 0
    assert 0 < checks["certify speed"]["figures"]["share"] < 1
    assert json.loads(report.read_text())["ok"] and SECRET not in report.read_text()


@pytest.mark.rdma
@pytest.mark.timeout(400)
def test_certify_fails_if_a_cancel_does_not_cut_the_sender_off(tmp_path):
    checks = certify(report := tmp_path / "report.json", NO_FENCE, ONLY_THE_FENCE)
    assert named("fail", checks) == {"certify fence"}
    assert "blocks were written after" in checks["certify fence"]["detail"]
    assert not json.loads(report.read_text())["ok"]


@pytest.mark.gpu
def test_it_finds_the_gpu_and_writes_by_cuda_ipc():
    checks = doctor("--device cuda --transport cuda-ipc")
    assert {"gpu 0", "nvrtc", "write cuda-ipc"} <= named("ok", checks), checks
    assert not named("fail", checks), checks
    assert "cuda:0" in checks["write cuda-ipc"]["detail"]
