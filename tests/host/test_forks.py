"""A forked child shares its parent's pool and progress table, so it must not use them."""

import asyncio
import os
import sys

import pytest

from tests.harness.endpoints import until
from tests.host.programs import TABLE, TOKENS
from tests.soak.forks import is_refused


def calls_that_a_child_gets_through(end, id, to):
    view, transfer = end.end, end.transfers[id]

    async def await_it():
        await transfer

    calls = {
        "finished": view.finished,
        "status": view.status,
        "drain": view.drain,
        "connect": lambda: view.connect("127.0.0.1:9"),
        "reject": lambda: view.reject("x"),
        "done": lambda: transfer.done,
        "wait": transfer.wait,
        "await": lambda: asyncio.run(await_it()),
        "cancel": transfer.cancel,
        "renew": lambda: transfer.renew(1),
        "add_done_callback": lambda: transfer.add_done_callback(print),
    }
    if to:
        calls["send"] = lambda: view.send("child", to, [5], 1)
        calls["ready"] = lambda: transfer.ready(0)
        calls["ready of a batch"] = lambda: view.ready(1, [transfer])
        calls["extend"] = lambda: transfer.extend(TABLE, TOKENS)
        calls["set_payload"] = lambda: transfer.set_payload(b"")
    else:
        calls |= {"expect": lambda: view.expect("child", [5], 1), "offers": view.offers}
    if hasattr(view, "allocate"):
        calls |= {"allocate": lambda: view.allocate(1), "free": lambda: view.free([9])}

    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            passed = [name for name, call in calls.items() if not is_refused(call)]
            with view, transfer:
                pass
            os.write(writer, repr((passed, view.healthy)).encode())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader) as answer:
        return answer.read()


@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_every_call_but_close_raises_in_a_child_and_the_parent_goes_on(rig, role):
    program, peer = rig.start(role)
    id = rig.begin()
    until(lambda: rig.receiver.api("status")["transfers"][0]["state"] == "moving")
    assert program.run(calls_that_a_child_gets_through, id, peer.address) == "([], False)"
    rig.sender.fill(TABLE, TOKENS, 77)
    rig.sender.ready(id)
    assert rig.receiver.outcome(id) == "ok" and rig.receiver.holds(TABLE, TOKENS, 77)
