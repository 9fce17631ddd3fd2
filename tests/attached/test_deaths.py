"""Programs and daemons die, and the others carry on."""

import os
import random
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

import kvxfer
from kvxfer.workload.pattern import Pattern
from tests.attached import programs
from tests.attached.services import (
    BLOCKS,
    ROLES,
    announce,
    failure,
    move,
    new_id,
    start_expect,
    start_send,
)
from tests.harness.endpoints import CONTEXT, until

# Large enough for a kill to land inside a copy, and with too few blocks for all the programs.
CROWDED = "--num_layers 8 --kv_num_head 4 --head_dim 128 --block_size 16 --max-block-num 24"
SPARED, HUNTED = 0, (1, 2, 3)


@pytest.fixture
def spawn():
    with ExitStack() as stack:

        def spawn(target, *arguments):
            process = CONTEXT.Process(target=target, args=arguments, daemon=True)
            process.start()
            stack.callback(kill, process)
            return process

        yield spawn


def kill(process):
    process.kill()
    process.join(60)


def open_files(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.slow)])
def test_200_programs_killed_at_random_leak_nothing_and_harm_no_other(services, spawn, transport):
    services.start_both(f"--transport {transport}", geometry=CROWDED)
    folder, to = services.folder, services.daemons["decode"].address
    services.attach("prefill").connect(to)
    services.close_clients()
    services.until_empty()
    descriptors = {daemon: open_files(daemon) for daemon in services.daemons.values()}

    def start(role, pairing):
        return spawn(programs.run, folder, role, pairing, to)

    def events():
        lines = (folder / "journal").read_text().splitlines()
        return Counter(tuple(line.split(" ", 2)) for line in lines)

    def busy(role):
        return [
            pairing
            for pairing in HUNTED
            if (folder / f"busy-{running[role, pairing].pid}").exists()
        ]

    running = {
        (role, pairing): start(role, pairing) for role in ROLES for pairing in (SPARED, *HUNTED)
    }
    for number in range(200):
        role = random.choice(ROLES)
        # Every tenth may be still starting, or attaching.
        place = role, random.choice(until(partial(busy, role)) if number % 10 else HUNTED)
        time.sleep(random.random() / 50)
        kill(victim := running[place])
        assert victim.exitcode == -signal.SIGKILL, events()
        running[place] = start(*place)

    before = events()
    until(lambda: all((events() - before)[role, str(pairing), "ok"] for role, pairing in running))
    for role in ROLES:
        (folder / f"stop-{role}").touch()
        for pairing in (SPARED, *HUNTED):
            running[role, pairing].join(90)
            assert running[role, pairing].exitcode == 0

    for _, pairing, event in events():
        # A decode program may be offered what its predecessor had only just asked for.
        assert event in (("ok",) if int(pairing) == SPARED else ("ok", "cancelled", "duplicate"))
    for role, daemon in services.daemons.items():
        assert re.search(r"has died, with [1-9] transfers", daemon.stderr)
        assert any(events()[role, str(pairing), "cancelled"] for pairing in HUNTED)
    services.until_empty()
    until(lambda: not any(services.status(role)["transfers"] for role in ROLES))
    until(lambda: all(open_files(daemon) <= count for daemon, count in descriptors.items()))


def hold_all_and_start(folder, role, id, to):
    client = kvxfer.attach(folder / role)
    blocks = client.allocate(BLOCKS)
    if role == "prefill":
        client.send(id, to, blocks, 8).ready(0)
    else:
        client.expect(id, blocks, 8)
    client.allocate(1, timeout=100)


@pytest.mark.parametrize("role", ROLES)
def test_a_dead_programs_transfers_are_cancelled_and_its_blocks_return(each_pair, spawn, role):
    prefill, decode = each_pair.attach_both()
    id, heir = new_id(), prefill if role == "prefill" else decode
    if role == "prefill":
        other, blocks = start_expect(decode, id, 8)
    else:
        other, blocks = start_send(prefill, id, decode.address, 8)
    victim = spawn(hold_all_and_start, each_pair.folder, role, id, decode.address)
    until(lambda: heir.status()["pool"]["waiting"])
    until(lambda: [t["state"] for t in decode.status()["transfers"]] == ["moving"])
    kill(victim)
    error = failure(other)
    assert error.reason == "cancelled" and "has died" in error.message
    heir.free(heir.allocate(BLOCKS, timeout=30))
    (decode if role == "prefill" else prefill).free(blocks)
    move(prefill, decode)


def test_closing_a_client_ends_its_transfers_and_no_others(pair):
    prefill, decode = pair.attach_both()
    leaving, ids = pair.attach("prefill"), (new_id(), new_id())
    kept = start_send(prefill, ids[0], decode.address, 8)[0]
    dropped = start_send(leaving, ids[1], decode.address, 8)[0]
    (received, blocks), (orphan, _) = (start_expect(decode, id, 8) for id in ids)
    until(lambda: [t["state"] for t in decode.status()["transfers"]] == ["moving"] * 2)
    leaving.close()
    assert dropped.done and not leaving.healthy
    assert failure(dropped).reason == failure(orphan).reason == "closed"
    assert pair.free_blocks("prefill") == BLOCKS - 1
    announce(kept)
    received.wait(30)
    assert Pattern(decode.cache).check(ids[0], blocks, 8) is None


@pytest.mark.parametrize("role", ROLES)
def test_when_a_daemon_dies_transfers_fail_and_programs_attach_again(services, role):
    services.start_both()
    clients = dict(zip(ROLES, services.attach_both(), strict=True))
    prefill, decode = clients.values()
    sent, source = start_send(prefill, "first", decode.address, 8)
    received, target = start_expect(decode, "first", 8)
    until(lambda: [t["state"] for t in decode.status()["transfers"]] == ["moving"])
    orphan, blocks = clients[role], source if role == "prefill" else target
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(orphan.allocate, BLOCKS, 100)
        until(lambda: orphan.status()["pool"]["waiting"])
        services.daemons[role].process.kill()
        assert waiting.exception(30).reason == "peer_lost"

    assert failure(sent).reason == failure(received).reason == "peer_lost"
    error = (sent if role == "prefill" else received).error
    assert error.retryable and f"{services.folder / role} has died" in error.message
    assert not orphan.healthy
    if role == "prefill":
        assert Pattern(orphan.cache).check("first", blocks, 8) is None, "the pool is still mapped"
        assert failure(orphan.send("second", decode.address, blocks, 8)).reason == "peer_lost"
    else:
        assert failure(orphan.expect("second", blocks, 8)).reason == "peer_lost"
    orphan.free(blocks)
    orphan.close()
    with pytest.raises(kvxfer.SetupError, match="no daemon serves"):
        kvxfer.attach(services.folder / role)

    services.start(role)  # over the socket that the dead one left
    clients[role] = services.attach(role)
    move(*clients.values())


def test_a_daemon_that_is_told_to_stop_finishes_what_is_in_flight(services):
    services.start_both()
    prefill, decode = services.attach_both()
    sent, _ = start_send(prefill, "last", decode.address, 8)
    received, blocks = start_expect(decode, "last", 8)
    spare = decode.allocate(1)
    services.daemons["decode"].process.terminate()
    until(lambda: decode.draining)
    assert failure(decode.expect("late", spare, 8)).reason == "closed"
    with pytest.raises(kvxfer.SetupError, match="draining"):
        kvxfer.attach(services.folder / "decode")
    announce(sent)
    received.wait(30)
    assert services.daemons["decode"].wait() == 0
    assert Pattern(decode.cache).check("last", blocks, 8) is None
    assert not (services.folder / "decode").exists()
    until(lambda: not decode.healthy)
