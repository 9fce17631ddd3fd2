"""The library: its names, and the status, metrics and reasons of a real transfer."""

import contextlib
import re

from prometheus_client import CollectorRegistry, generate_latest

import kvxfer
from kvxfer import kernels
from tests.compatibility.surface.facts import keys, metrics, variables_read
from tests.compatibility.surface.signatures import module_names
from tests.compatibility.waiting import PATIENCE, until


def lines(folder):
    spec, registry = kvxfer.CacheSpec(2, 1, 8, 16, "bfloat16"), CollectorRegistry()
    source, target = (kvxfer.KVCache.allocate(spec, 4) for _ in "ab")
    other = kvxfer.KVCache.allocate(kvxfer.CacheSpec(2, 1, 8, 16, "bfloat16", model="other"), 4)
    options = {"transport": "tcp", "registry": registry}
    with contextlib.ExitStack() as stack:
        with variables_read(["KVXFER_SECRET"]) as seen:
            receiver = stack.enter_context(kvxfer.Receiver(target, **options))
            yield from (f"env library {name}" for name in sorted(seen))
        sender = stack.enter_context(kvxfer.Sender(source, **options))
        yield from keys("connect()", sender.connect(receiver.address))
        sent = sender.send("a", receiver.address, [0], 16)
        offer = until(receiver.offers)[0]
        yield from keys("Sender.status()", sender.status())
        yield from keys("Receiver.status()", receiver.status())
        received = receiver.expect("a", [1], 16)
        for layer in range(2):
            sent.ready(layer)
        sent.wait(PATIENCE), received.wait(PATIENCE)
        with kvxfer.Sender(other, **options) as stranger, contextlib.suppress(kvxfer.TransferError):
            stranger.connect(receiver.address)  # so that a refusal is counted
        text = generate_latest(registry).decode()
        yield from metrics("library", text)

        instances = [spec, source, receiver, sender, sent, received, offer, kvxfer.Network()]
        instances += [kvxfer.CacheGroup("g", [0]), kvxfer.SetupError("")]
        yield from module_names(kvxfer, [*instances, kvxfer.TransferError("expired", "")])
    yield from module_names(kernels)
    for reason in set(re.findall(r'outcome="(\w+)"', text)) - {"ok"}:
        yield f"reason {reason} retryable={kvxfer.TransferError(reason, '').retryable}"
