import json
import signal
import socket
import time

import psutil
import pytest

from kvxfer import CacheSpec, KVCache, Sender, TransferError
from kvxfer.errors import printable
from kvxfer.settings import EndpointSettings
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.remote import RemoteDecode
from kvxfer.workload.synthetic import timed_send
from tests.daemon.processes import (
    GEOMETRY,
    ITERATION_BYTES,
    SECRET,
    TOKEN_BYTES,
    WORKLOAD,
    error_of,
    free_port,
    patched,
    report,
    run,
    until,
)

SPEC = CacheSpec(3, 4, 16, 8, "bfloat16", "HND", scales=True)


@pytest.fixture
def sender():
    with Sender(KVCache.allocate(SPEC, 16)) as sender:
        yield sender


def send(sender, decode, id, blocks, ready=True):
    transfer = sender.send(id, to=decode.address, blocks=range(blocks), num_tokens=8 * blocks)
    for layer in range(3 if ready else 0):
        transfer.ready(layer)
    return transfer


def test_prefill_may_start_first_and_takes_decodes_geometry(start, start_decode):
    address = f"127.0.0.1:{free_port()}"
    prefill = start(f"prefill --to {address} --json {WORKLOAD}")
    prefill.logged("connecting")
    decode = start_decode(f"--once --listen {address}")
    sent, received = prefill.report(), decode.report()
    assert sent["config"] == received["config"]
    assert (sent["pool_blocks"], received["pool_blocks"]) == (20, 2000)
    for result in sent, received:
        assert (result["bytes"], result["verified"]) == (3 * ITERATION_BYTES, True)
    assert sent["seconds"] == pytest.approx(received["seconds"])


def test_fastdeploys_launch_line_works(start):
    ports = f"--decode_zmq_port {free_port()} --decode_rdma_port {free_port()} --transport tcp"
    decode = start(f"--splitwise_role decode {ports} {GEOMETRY} {WORKLOAD}")
    result = report(f"--decode_ip 127.0.0.1 --splitwise_role=prefill {ports} {GEOMETRY} {WORKLOAD}")
    assert (result["bytes"], result["verified"]) == (3 * ITERATION_BYTES, True)
    assert decode.wait() == 0


def test_many_clients_share_a_pool_that_holds_one_at_a_time(start, start_decode):
    decode = start_decode("--max_block_num 12")
    line = f"prefill --to {decode.address} --json {WORKLOAD} --benchmark_iters 30"
    flags = ["--transport shm", "--transport tcp", "--pattern scattered", "--layout NHD"]
    for prefill in [start(f"{line} {each}") for each in flags]:
        assert prefill.report()["verified"]
    assert decode.metric("kvxfer_bytes_total") == 4 * 31 * ITERATION_BYTES
    assert decode.metric("kvxfer_free_blocks") == 12


def test_a_plain_sender_is_served_and_waits_while_the_pool_is_full(start_decode, sender):
    decode = start_decode("--max_block_num 8 --once")
    first = send(sender, decode, "first", 6, ready=False)
    until(lambda: decode.metric("kvxfer_free_blocks") == 2)
    second, quitter = send(sender, decode, "second", 6), send(sender, decode, "quitter", 6)
    until(lambda: decode.metric("kvxfer_waiting_requests") == 2)
    quitter.cancel()
    with pytest.raises(TransferError, match="9 blocks are needed, but the pool has 8"):
        send(sender, decode, "large", 9).wait()
    assert not second.done
    for layer in range(3):
        first.ready(layer)
    first.wait()
    second.wait()
    until(lambda: decode.metric("kvxfer_free_blocks") == 8, 10)
    sender.close()
    result = decode.report()
    assert (result["bytes"], result["verified"]) == (12 * 8 * TOKEN_BYTES, None)


def test_a_wait_for_blocks_is_bounded_and_a_client_that_leaves_frees_its_own(start_decode):
    decode = start_decode("--max_block_num 10")
    with RemoteDecode(decode.address, EndpointSettings()) as holder:
        holder.reserve(["held"], 64, "scattered")
        refusal = error_of(run(f"prefill --to {decode.address} {WORKLOAD} --timeout 0.3"))
        assert "10 blocks were not free in 0.3 s" in refusal
    until(lambda: decode.metric("kvxfer_free_blocks") == 10)


def test_a_prefill_that_waits_for_blocks_can_be_stopped(start, start_decode):
    decode = start_decode("--max_block_num 10")
    with RemoteDecode(decode.address, EndpointSettings()) as holder:
        holder.reserve(["held"], 64, "scattered")
        prefill = start(f"prefill --to {decode.address} {WORKLOAD} --drain-timeout 0.1")
        until(lambda: decode.metric("kvxfer_waiting_requests") == 1)
        prefill.process.terminate()
        assert prefill.wait() == 130
        until(lambda: decode.metric("kvxfer_waiting_requests") == 0)


def test_stale_data_fails_the_check_and_decodes_exit_status(start_decode, sender):
    decode = start_decode("--once")
    Pattern(sender.cache).fill("earlier", [0, 1], 16)
    with RemoteDecode(decode.address, EndpointSettings()) as remote:
        for id, wrong in ("earlier", False), ("later", True):
            remote.reserve([id], 16, "contiguous")
            timed_send(sender, remote.addresses, {id: [0, 1]}, 16)
            assert bool(remote.check()) == wrong
    sender.close()
    assert decode.wait() == 1


def test_sigterm_finishes_what_is_in_flight_refuses_more_and_exits_0(start_decode, sender):
    decode = start_decode("--max_block_num 8")
    assert decode.get("/readyz") == decode.get("/healthz") == (200, "ok\n")
    flying = send(sender, decode, "flying", 6, ready=False)
    waiting = send(sender, decode, "waiting", 6)
    until(lambda: decode.metric("kvxfer_waiting_requests") == 1)
    decode.process.terminate()
    until(lambda: decode.get("/readyz") == (503, "draining\n"))
    assert decode.get("/healthz")[0] == 200
    for refused in waiting, send(sender, decode, "late", 1):
        with pytest.raises(TransferError) as error:
            refused.wait()
        assert error.value.retryable
    for layer in range(3):
        flying.ready(layer)
    flying.wait()
    assert decode.report()["bytes"] == 6 * 8 * TOKEN_BYTES


def test_draining_is_bounded(start_decode, sender):
    decode = start_decode("--drain-timeout 0.2 --max_block_num 8")
    stuck = send(sender, decode, "stuck", 8, ready=False)
    until(lambda: decode.metric("kvxfer_free_blocks") == 0)
    decode.process.terminate()
    assert decode.wait() == 0
    with pytest.raises(TransferError):
        stuck.wait()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP])
def test_prefill_says_so_when_decode_goes_away(start, start_decode, how):
    decode = start_decode()
    prefill = start(f"prefill --to {decode.address} {WORKLOAD} --duration 100 --peer-timeout 2")
    until(lambda: decode.metric("kvxfer_bytes_total"))
    decode.process.send_signal(how)
    assert prefill.process.wait(30) == 1
    assert " error: " in prefill.stderr and "Traceback" not in prefill.stderr


def test_refused_clients_are_told_why_and_decode_carries_on(start_decode, tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    decode = start_decode("--max_block_num 20 --secret-file", tmp_path / "secret")
    line, env = f"prefill --to {decode.address} {WORKLOAD}", {"KVXFER_SECRET": SECRET}
    for flags, words in [
        ("--cache_dtype float16", ["dtype", "float16", "bfloat16"]),
        ("--num_layers 5", ["num_layers", "5", "3"]),
        ("--blocks_per_transfer 21", ["20 blocks is too small", "21"]),
    ]:
        refusal = error_of(run(f"{line} {flags}", env=env))
        assert all(word in refusal for word in words), refusal
    assert "secret" in error_of(run(line, env={"KVXFER_SECRET": SECRET.upper()}))
    assert decode.metric("kvxfer_bytes_total") == 0
    assert report(line, env=env)["verified"]
    assert SECRET not in decode.stderr + decode.get("/metrics")[1] + decode.get("/status")[1]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("decode --listen 127.0.0.1:{busy}", ":{busy}"),
        ("decode --listen 127.0.0.1:0 --metrics 127.0.0.1:{busy}", ":{busy}"),
        ("decode --listen 127.0.0.1:0 --transport tcp --data-port {busy}", "{busy}"),
        ("decode --listen 0.0.0.0:0", "secret"),
        ("decode --listen nowhere", "nowhere"),
        ("decode --max_block_num 4 --blocks_per_transfer 5", "4 blocks is too small"),
        ("decode --pool-size 1KiB", "1KiB"),
        ("decode --pool-size lots", "'lots'"),
        ("decode --tp 2", "torchrun --nproc-per-node 2"),
        ("prefill --to 127.0.0.1:{free} --connect-timeout 0.3", "127.0.0.1:{free}"),
        ("prefill --to 127.0.0.1:99999", "99999"),
    ],
)
def test_bad_input_gets_one_message_that_names_it(line, named):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ports = {"busy": server.getsockname()[1], "free": free_port()}
        assert named.format(**ports) in error_of(run(f"{line.format(**ports)} {GEOMETRY}"))


def test_json_logs_name_the_transfer_and_the_peer(start_decode, sender):
    decode = start_decode("--log-format json --log-level debug")
    id = 'two\nlines "quoted" \x1b[31m'
    transfer = send(sender, decode, id, 1, ready=False)
    until(lambda: decode.metric("kvxfer_free_blocks") == 1999)
    transfer.cancel()
    decode.logged("quoted")
    lines = [json.loads(line) for line in decode.stderr.splitlines()]
    assert any(line.get("transfer") == printable(id) and line.get("peer") for line in lines), lines


def test_an_idle_daemon_uses_under_one_percent_of_a_core(start_decode, sender):
    decode = start_decode()
    send(sender, decode, "warm", 1).wait()
    process = psutil.Process(decode.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(4)
    assert sum(process.cpu_times()[:2]) - before < 0.04


def test_prefill_waits_for_a_name_that_does_not_resolve_yet(start_decode):
    late_name = """
import itertools
from kvxfer import SetupError
from kvxfer.control import lookup
tries = itertools.count()
def resolve_all(host):
    if next(tries) < %d:
        raise SetupError(f"cannot resolve the host {host!r}")
    return ["127.0.0.1"]
lookup.resolve_all = resolve_all
"""
    line = f"prefill --to {start_decode().address.replace('127.0.0.1', 'decode.test')} {WORKLOAD}"
    done = run(line, command=patched(late_name % 2))
    assert done.returncode == 0 and done.stderr.count("cannot resolve") == 1, done.stderr
    never = run(line, "--connect-timeout=1", command=patched(late_name % 1000))
    assert "cannot resolve" in error_of(never)
