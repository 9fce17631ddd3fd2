"""`kvxfer bench ttft`."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kvxfer.util import checks


def ttft(
    transport: Annotated[str, typer.Option(help="cuda-ipc or tcp.")] = "cuda-ipc",
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=2, help="A prompt's length; may be repeated. Default: 1k, 8k and 32k."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed requests of each length and way.")] = 9,
    model: Annotated[
        str | None, typer.Option(help="Default: Llama-3-8B's shape, with made-up weights.")
    ] = None,
    vllm_flags: Annotated[str, typer.Option(help="More flags for every `vllm serve`.")] = "",
    nixl: Annotated[
        bool, typer.Option(help="Also time NixlConnector, pulling and pushing.")
    ] = True,
    logs: Annotated[
        Path | None, typer.Option(help="A new folder in which to keep the servers' logs.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure time to first token in the vLLM that is installed, with all servers on one GPU."""
    from kvxfer.bench.ttft import experiment

    checks.choice("transport", transport, ("cuda-ipc", "tcp"))
    if logs:
        logs.mkdir(parents=True)
    rows = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        experiment.start(
            transport, model, shlex.split(vllm_flags), nixl, logs or Path(scratch)
        ) as ways,
    ):
        for length in tokens or (1024, 8192, 32768):
            for row in experiment.measure(ways, length, runs):
                rows.append(row._asdict())
                if not as_json:
                    print(
                        "{tokens:6} tokens  {way:23} {first_token:7.1f} ms "
                        "({least:.1f} to {most:.1f}); prefill {prefill:.1f}".format(**rows[-1]),
                        flush=True,
                    )
    if as_json:
        print(json.dumps({"transport": transport, "rows": rows}))
