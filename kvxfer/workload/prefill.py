"""The prefill daemon: connects to decode, and repeats its workload."""

import itertools
import logging
import secrets
import signal
import threading
import time
from typing import Protocol

from kvxfer import Sender
from kvxfer.daemon.geometry import load_config, pool_spec
from kvxfer.daemon.node import Node
from kvxfer.workload.remote import RemoteDecode
from kvxfer.workload.results import Progress, Report, RunStats, describe
from kvxfer.workload.settings import LoopbackSettings, PrefillRunSettings
from kvxfer.workload.synthetic import SyntheticWorkload

log = logging.getLogger(__name__)


class Workload(Protocol):
    warmups: int
    iterations: int

    def iterate(self, sender: Sender, name: str, timed: bool) -> tuple[int, float, str | None]:
        """Run once, under ids that start with `name`: (bytes, seconds, what arrived wrong)."""

    def report(self) -> Report: ...


def check_workload(settings: PrefillRunSettings | LoopbackSettings) -> None:
    """Refuse a bad workload without waiting for decode."""
    if settings.prompt and not settings.model:
        raise ValueError(f"--prompt {settings.prompt[0]!r} needs --model")
    if settings.model:
        load_config(settings.model)
        if not settings.prompt:
            raise ValueError(f"--model {settings.model!r} needs --prompt")


def run_prefill(node: Node, settings: PrefillRunSettings, progress: Progress) -> Report:
    """Run the workload to its end, or until `node.stop`. Every rank returns the same figures."""
    check_workload(settings)
    log.info("connecting to decode at %s", settings.to)
    with RemoteDecode(settings.to, settings) as decode:
        spec = pool_spec(node, decode.spec)
        workload: Workload
        if settings.model:
            from kvxfer.workload.prompts import ModelWorkload

            workload = ModelWorkload(node, settings, decode, spec)
        else:
            workload = SyntheticWorkload(node, settings, decode, spec)
        sender = node.open_sender()
        peers = [sender.connect(address, settings.connect_timeout) for address in decode.addresses]
        # Two ranks that share no head need no transport.
        chosen = [(peer["transport"], peer["why"]) for peer in peers if peer["transport"]]
        chosen = [choice for rank in decode.gather(node.rank, chosen) for choice in rank]
        stats, wrong = _repeat(node, settings, decode, sender, workload, progress)
    if wrong:
        log.error("%s", wrong)
    theirs = {"tp": decode.spec.tp_size, "block_size": decode.spec.block_size}
    theirs |= {"layout": decode.spec.layout, "device": decode.device}
    return {
        "transport": "+".join(sorted({transport for transport, _ in chosen})),
        "why": "; ".join(sorted({why for _, why in chosen})),
        **describe(node.cache),
        "decode": theirs | {"pool_blocks": decode.num_blocks},
        **stats.report(),
        "verified": not wrong,
        **workload.report(),
    }


def _repeat(
    node: Node,
    settings: PrefillRunSettings,
    decode: RemoteDecode,
    sender: Sender,
    workload: Workload,
    progress: Progress,
) -> tuple[RunStats, str | None]:
    threading.Thread(target=_bound_draining, args=(node,), daemon=True).start()
    run = decode.gather(node.rank, secrets.token_hex(6))[0]
    stats, began = RunStats(), time.monotonic()
    for number in itertools.count():
        timed = number >= workload.warmups
        nbytes, seconds, wrong = workload.iterate(sender, f"{run}-{number}", timed)
        node.collect()
        if timed:
            stats.add(nbytes, seconds)
        share = (number + 1) / (workload.warmups + workload.iterations)
        if settings.duration:
            share = min((time.monotonic() - began) / settings.duration, 1 if timed else 0.99)
        # All ranks stop when any would.
        votes = decode.gather(node.rank, [1 if wrong or node.stop.is_set() else share, wrong])
        share, wrong = max(vote[0] for vote in votes), votes[0][1]
        if node.rank.number == 0:
            progress(share, stats)
        if share >= 1:
            break
    return stats, wrong


def _bound_draining(node: Node) -> None:
    """Interrupt an iteration that is still waiting `--drain-timeout` after a signal."""
    node.stop.wait()
    time.sleep(node.settings.drain_timeout)
    log.warning("work was still in flight after %g s", node.settings.drain_timeout)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
