"""`kvxfer status`."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess

import pytest

from tests.attached.services import BLOCKS, start_expect, start_send
from tests.daemon.processes import (
    GEOMETRY,
    KVXFER,
    Daemon,
    environment,
    error_of,
    report,
    run,
    until,
)

AWKWARD_ID = "[bold]a\x1b[2Jb"


@pytest.fixture
def watch(pair):
    watchers = []

    def watch(flags):
        watchers.append(Daemon(f"status --watch --interval 0.02 {flags}", pair.folder / "decode"))
        return watchers[-1]

    yield watch
    for watcher in watchers:
        watcher.close()


def test_it_shows_peers_transports_transfers_and_the_pool(services):
    services.start_both("--transport tcp --metrics 127.0.0.1:0")
    (prefill, decode), daemon = services.attach_both(), services.daemons["decode"]
    start_send(prefill, AWKWARD_ID, decode.address, 20, timeout=150)
    start_expect(decode, AWKWARD_ID, 20, timeout=150)
    until(lambda: [t["state"] for t in decode.status()["transfers"]] == ["moving"])

    path = services.folder / "decode"
    for way, place in (("socket", path), ("metrics", daemon.web), ("to", daemon.address)):
        status = report(f"status --{way}", place)
        assert (status["role"], status["address"]) == ("decode", decode.address)
        assert [peer["transport"] for peer in status["peers"]] == ["tcp"]
        assert [(t["id"], t["state"]) for t in status["transfers"]] == [(AWKWARD_ID, "moving")]
        assert (status["pool"]["blocks"], status["pool"]["free_blocks"]) == (BLOCKS, BLOCKS - 3)
        assert [(p["blocks"], p["transfers"]) for p in status["programs"]] == [(3, 1)]
    assert daemon.metric("kvxfer_attached_programs") == 1

    table = run("status --socket", path).stdout
    for line in (
        f"decode at {decode.address}: ready",
        f"pool: {BLOCKS - 3} of {BLOCKS} blocks free",
        r"\S+ +0 of 1 +tcp ",
        re.escape(r"[bold]a\x1b[2Jb") + " +moving",
        r"\d+ +attached +3 +1",
    ):
        assert re.search(f"^{line}", table, re.M), table
    assert "\x1b" not in table
    assert run("status --socket", services.folder / "prefill").stdout.startswith("prefill: ready")


def test_it_shows_a_decode_that_runs_a_workload_and_is_not_its_one_client():
    daemon = Daemon(f"decode --once --listen 127.0.0.1:0 {GEOMETRY} --max-block-num 7")
    try:
        for _ in range(2):
            table = run("status --to", daemon.address).stdout
            assert "7 of 7 blocks free" in table and "no peers" in table and "program" not in table
    finally:
        daemon.close()


def test_watch_follows_the_daemon_until_ctrl_c(pair, watch):
    table, lines = watch("--socket"), watch("--json --socket")
    for watcher in (table, lines):
        until(lambda: watcher.stdout)  # noqa: B023
    pair.attach("decode").allocate(5)
    until(lambda: f"{BLOCKS - 5} of {BLOCKS} blocks free" in table.stdout)
    until(lambda: f'"free_blocks": {BLOCKS - 5}' in lines.stdout)
    for watcher in (table, lines):
        watcher.process.send_signal(signal.SIGINT)
        assert watcher.wait() == 0 and not watcher.stderr
    free = [json.loads(line)["pool"]["free_blocks"] for line in lines.stdout.splitlines()]
    assert (free[0], free[-1]) == (BLOCKS, BLOCKS - 5)


def test_watch_redraws_a_terminal_in_place(pair):
    ours, theirs = pty.openpty()
    command = [*KVXFER, "status", "--watch", "--interval", "0.02", "--socket"]
    shown = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text.encode() in shown

    env = environment(TERM="xterm", COLUMNS="100")
    with subprocess.Popen([*command, pair.folder / "decode"], stdout=theirs, env=env) as watcher:
        try:
            until(lambda: shows(f"{BLOCKS} of {BLOCKS}"))
            pair.attach("decode").allocate(5)
            until(lambda: shows(f"{BLOCKS - 5} of {BLOCKS}"))
            assert shows("\x1b[2K"), "it erases what it drew"
        finally:
            watcher.kill()
            os.close(ours)
            os.close(theirs)


def test_a_wrong_place_is_one_clear_error(tmp_path):
    path = tmp_path / "none"
    assert f"no daemon serves {path}" in error_of(run("status --socket", path))
    assert "--interval" in error_of(run("status --watch --interval 0 --socket", path))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "no daemon serves --metrics" in error_of(run("status --metrics", address))
        assert "only one of" in error_of(run(f"status --to {address} --socket", path))
