"""Running daemons: their routes, metrics and clients, and the commands' JSON reports."""

import contextlib
import json
import subprocess

import kvxfer
from tests.compatibility.surface.facts import keys, metrics
from tests.compatibility.surface.programs import KVXFER, free_port, get, output
from tests.compatibility.surface.signatures import members
from tests.compatibility.waiting import PATIENCE, until

ROUTES = ("/metrics", "/healthz", "/readyz", "/status")
SMALL_POOL = ["--device", "cpu", "--num-layers", "2", "--block-size", "16", "--max-block-num", "8"]


@contextlib.contextmanager
def daemon(role, folder, *flags):
    port, path = free_port(), folder / role
    command = [*KVXFER, role, *SMALL_POOL, "--transport", "tcp", "--log-level", "error", *flags]
    command += ["--socket", str(path), "--metrics", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            with kvxfer.attach(path, timeout=PATIENCE) as client:
                yield client, port
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def lines(folder):
    with (
        daemon("decode", folder, "--listen", "127.0.0.1:0") as (decode, decode_port),
        daemon("prefill", folder) as (prefill, prefill_port),
    ):
        yield from members("kvxfer.Client", decode)
        sent = prefill.send("a", decode.address, prefill.allocate(1), 16)
        until(decode.offers)
        yield from keys("Client.status()", decode.status())
        yield from keys("/status", json.loads(get(decode_port, "/status")[1]))
        shown = output(*KVXFER, "status", "--json", "--socket", str(folder / "decode"))
        yield from keys("kvxfer status", json.loads(shown))
        received = decode.expect("a", decode.allocate(1), 16)
        for layer in range(2):
            sent.ready(layer)
        sent.wait(PATIENCE), received.wait(PATIENCE)
        for role, port in (("decode", decode_port), ("prefill", prefill_port)):
            yield from metrics(role, get(port, "/metrics")[1])
            yield from (f"http {role} GET {route} {get(port, route)[0]}" for route in ROUTES)
    run = ["--blocks-per-transfer", "1", "--warmup-iters", "0", "--benchmark-iters", "1"]
    report = output(*KVXFER, "loopback", *SMALL_POOL, *run, "--transport", "tcp", "--json")
    yield from keys("kvxfer loopback", json.loads(report))
    report = output(*KVXFER, "doctor", "--device", "cpu", "--transport", "tcp", "--json")
    yield from keys("kvxfer doctor", json.loads(report))
