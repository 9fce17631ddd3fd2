"""The current code and a build of each release move caches between them."""

import sys
from contextlib import ExitStack, closing

import pytest

from tests.compatibility.builds import Build
from tests.compatibility.pair import LAYERS, LISTEN, MODEL, PATHS, ROLES, SHM, TCP, TOKENS, Pair
from tests.compatibility.released import FIRST, environment, planted, tree
from tests.daemon.processes import GEOMETRY, ITERATION_BYTES, WORKLOAD, Daemon, report, run
from tests.harness.endpoints import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
CHUNK, SKIP = 90, 21  # both inside a block, at either end
WHOLE_BLOCKS = 72  # of the first chunk: the rest may wait for the next


def move_with_every_option(pair):
    request = pair.request("every option")
    pair.send(request, upto=CHUNK, tag=b"tag", has_payload=True)
    pair.sender.ready(request.id, LAYERS[::-1])
    if pair.receiver.address:  # a listening sender offers only when it is asked
        assert until(pair.receiver.offered) == {request.id: (TOKENS, b"tag")}
    pair.expect(request, skip_tokens=SKIP, tag=b"tag")
    pair.wait_for_layers(request, LAYERS, SKIP, WHOLE_BLOCKS)
    for upto in (2 * CHUNK, TOKENS):
        pair.sender.on(request.id, "extend", request.src, upto)
        pair.sender.ready(request.id)
    pair.sender.on(request.id, "set_payload", b"first token")
    pair.check_arrived(request, SKIP)
    assert pair.receiver.on(request.id, "payload") == b"first token"
    assert pair.sender.on(request.id, "nbytes") == pair.receiver.on(request.id, "nbytes") > 0
    for end in pair.sender, pair.receiver:
        assert end.on(request.id, "transport") == pair.transport


def skip_every_token(pair):
    request = pair.request("all cached")
    pair.expect(request, skip_tokens=TOKENS)
    pair.send(request)
    pair.sender.ready(request.id)
    pair.check_arrived(request, skip=TOKENS)


def refuse_another_tag(pair):
    request = pair.request("unlike tags")
    pair.expect(request, tag="one")
    pair.send(request, tag=2)
    pair.check_ended(request, "mismatch")


def close_in_mid_transfer(pair, role):
    request = pair.start(f"the {role} closes", LAYERS[:1])
    pair.wait_for_layers(request, LAYERS[:1])
    getattr(pair, role).api("close")
    pair.check_ended(request, "closed")


@pytest.mark.parametrize("hybrid", [False, True], ids=["plain", "hybrid"])
@pytest.mark.parametrize("listener", ROLES, ids="{}-listens".format)
@pytest.mark.parametrize("path", PATHS)
def test_transfers(sides, path, listener, hybrid):
    """One connection serves all the steps, as opening one is slow on Soft-RoCE."""
    pair = Pair(*sides, path, listener, hybrid)
    pair.move("plain")
    move_with_every_option(pair)
    skip_every_token(pair)
    refuse_another_tag(pair)
    pair.move("after a refusal")
    close_in_mid_transfer(pair, listener)


def test_a_release_passes_over_the_priority_in_an_offer_or_a_grant(sides, direction):
    pair = Pair(*sides, TCP, "receiver")
    sent, expected = ({"priority": -5} if name == "current" else {} for name in direction)
    pair.expect(request := pair.request("with a priority"), **expected)
    pair.send(request, **sent)
    pair.sender.ready(request.id, LAYERS)
    pair.check_arrived(request)


def test_renewals_and_heartbeats_keep_an_idle_transfer_alive(sides):
    seconds, idle = 4, []
    for renewer, other in ROLES, ROLES[::-1]:
        pair = Pair(*sides, TCP, "receiver", peer_timeout=seconds)
        request = pair.start(f"the {renewer} renews", LAYERS[:1])
        pair.wait_for_layers(request, LAYERS[:1])
        getattr(pair, other).on(request.id, "renew", seconds)
        getattr(pair, renewer).on(request.id, "renew", 60)
        idle.append((pair, request))

    # A transfer that nobody sends marks the time at which both limits have passed.
    clock = Pair(*sides, TCP, "receiver", seconds=seconds + 1)
    clock.expect(request := clock.request("never sent"))
    assert clock.receiver.outcome(request.id).startswith("expired")
    for pair, request in idle:
        pair.sender.ready(request.id, LAYERS[1:])
        pair.check_arrived(request)


def test_ranks_of_both_builds_agree_on_who_sends_a_head_that_they_share(sides):
    shape, blocks = MODEL | {"block_size": 16, "layout": "NHD"}, list(range(13))
    senders = [
        sides[rank % 2].end(
            "Sender", shape | {"tp_size": 4, "tp_rank": rank}, True, transport="tcp"
        )
        for rank in range(4)
    ]
    receivers = [
        build.end("Receiver", shape | {"tp_size": 2, "tp_rank": rank}, True, transport="tcp")
        for rank, build in enumerate(sides)
    ]
    to = [receiver.address for receiver in receivers]
    for seed in range(8):
        id = f"request {seed}"
        for receiver in receivers:
            receiver.expect(id, blocks=blocks, num_tokens=TOKENS)
        for sender in senders:
            sender.fill(blocks, TOKENS, seed)
            sender.send(id, to=to, blocks=blocks, num_tokens=TOKENS)
            sender.ready(id)
        assert {end.outcome(id) for end in senders + receivers} == {"ok"}
        assert all(receiver.holds_only(blocks, TOKENS, seed) for receiver in receivers)


def command_of(build, module="kvxfer"):
    return {"command": [sys.executable, "-P", "-m", module], "env": environment(build.folder)}


def test_a_program_attaches_to_the_daemons_of_another_build(sides, tmp_path):
    program = command_of(sides[0], "tests.compatibility.attached_program")
    sockets = tmp_path / "prefill", tmp_path / "decode"
    lines = f"prefill {GEOMETRY} --socket", f"decode {GEOMETRY} --listen {LISTEN} --socket"
    with ExitStack() as stack:
        for line, socket in zip(lines, sockets, strict=True):
            stack.callback(Daemon(line, socket, **command_of(sides[1])).close)
        done = run("", *sockets, **program)
        assert done.stdout == "[0, 2]\n", done.stderr
        assert report("status --socket", sockets[1], **command_of(sides[0]))["role"] == "decode"


def test_a_prefill_daemon_calls_a_decode_daemon(sides):
    prefill, decode = map(command_of, sides)
    with closing(Daemon(f"decode --listen {LISTEN} --once --json {GEOMETRY}", **decode)) as daemon:
        result = report(f"prefill --to {daemon.address} {WORKLOAD}", **prefill)
        assert result["verified"]
        assert result["bytes"] == daemon.report()["bytes"] == 3 * ITERATION_BYTES


@pytest.mark.parametrize(
    ("path", "pattern", "replacement", "symptom"),
    [
        pytest.param(TCP, r'"skip"', '"cached"', "protocol", id="a field is renamed"),
        pytest.param(
            SHM,
            r"Board\(slots.address, bells.address, num_slots,",
            "Board(slots.address + 64, bells.address, num_slots - 1,",
            "expired",
            id="the board gets a header",
        ),
    ],
)
def test_a_planted_break_is_caught(builds, tmp_path, path, pattern, replacement, symptom):
    """The break goes into a copy of a release, whose source never changes."""
    with Build(planted(tree(FIRST), tmp_path, pattern, replacement)) as broken:
        Pair(broken, broken, path, "receiver").move("a build agrees with itself")
        for sides in (broken, builds["current"]), (builds["current"], broken):
            pair = Pair(*sides, path, "receiver", seconds=2 if symptom == "expired" else 45)
            with pytest.raises(AssertionError, match=f"ended with .*{symptom}: "):
                pair.move("plain")
