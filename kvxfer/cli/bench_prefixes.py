"""The `kvxfer bench` commands for shared prefixes."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from kvxfer.cli.bench_engines import AsJson, Logs, Model, VllmFlags
from kvxfer.util import checks
from kvxfer.util.limits import MAX_PEERS

_LINES = {
    "held": "{tokens:6} tokens held: computed {computed_ms:.1f} ms, fetched {fetched_ms:.1f} "
    "({ratio:.3f} of it; {fetches} fetches), from its own cache {own_cache_ms:.1f}",
    "missed": "{tokens:6} tokens that nobody holds: one engine {one_engine_ms:.1f} ms, "
    "with the connector {connector_ms:+.2f}, and with sharing too {sharing_ms:+.2f}",
    "holder": "the holder, {way}: {mean_ms:.3f} ms between tokens, p50 {p50_ms:.3f}, "
    "p99 {p99_ms:.3f}; {gb_per_s:.3g} GB/s served",
    "rows": "{peers:4} peers: a look-up takes {nobody_holds_ms:.3f} ms if nobody holds the prompt, "
    "{nobody_holds_more_ms:.3f} if nobody holds more of it, and {all_hold_ms:.3f} if all hold it\n"
    "{memory_mb:.1f} MB; {idle_cpu_percent:.1f}% of a core when idle; {cpu_percent:.1f}% and "
    "{kb_per_s:.0f} kB/s while the peers take {prompts_per_s:.0f} prompts a second",
}


class _Report(dict[str, list[dict[str, Any]]]):
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def add(self, kind: str, row: Any) -> None:
        self.setdefault(kind, []).append(row._asdict())
        if not self._as_json:
            print(_LINES[kind].format(**row._asdict()), flush=True)

    def end(self) -> None:
        if self._as_json:
            print(json.dumps(self))


def prefixes(
    transport: Annotated[str, typer.Option(help="cuda-ipc or tcp.")] = "cuda-ipc",
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=64, help="A held prefix's length; may be repeated. Default: 8k and 32k."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed requests of each length and way.")] = 5,
    model: Model = None,
    vllm_flags: VllmFlags = "",
    logs: Logs = None,
    as_json: AsJson = False,
) -> None:
    """Measure vLLM's time to first token with a prefix from a peer, and what sharing costs."""
    from kvxfer.bench.prefixes import engines

    checks.choice("transport", transport, ("cuda-ipc", "tcp"))
    lengths, report = tokens or (8192, 32768), _Report(as_json)
    if logs:
        logs.mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        engines.start(transport, model, shlex.split(vllm_flags), logs or Path(scratch)) as rig,
    ):
        for length in lengths:
            report.add("held", engines.time_held(rig, length, runs))
        for length in (min(lengths) // 8, min(lengths)):
            report.add("missed", engines.time_missed(rig, length, 6 * runs))
        for row in engines.time_holder(rig, max(lengths), runs) if transport == "tcp" else ():
            report.add("holder", row)
    report.end()


def lookup(
    peers: Annotated[
        list[int] | None,
        typer.Option(min=1, max=MAX_PEERS, help="May be repeated. Default: 16 and 160."),
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=1, max=2**23, help="What each peer holds, in blocks of 16.")
    ] = 500_000,
    rate: Annotated[int, typer.Option(min=1, help="Each peer's new prompts in a second.")] = 5,
    seconds: Annotated[int, typer.Option(min=1, help="For how long CPU time is counted.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Measure what looking prefixes up costs one engine, among simulated peers."""
    from kvxfer.bench.prefixes.lookup import measure

    report = _Report(as_json)
    for count in peers or (16, 160):
        report.add("rows", measure(count, tokens, rate, seconds))
    report.end()
