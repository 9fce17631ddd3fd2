"""Where every command is registered."""

from importlib import metadata
from typing import Annotated

import typer

from kvxfer.cli import (
    bench_engines,
    bench_kernels,
    bench_prefixes,
    bench_rdma,
    bench_transfer,
    daemons,
    doctor,
    install_pyverbs,
    status,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich cuts long flags short on a narrow terminal
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)
bench = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Measure the kernels and the transports."
)


def _print_version(asked: bool) -> None:
    if asked:
        print("kvxfer", metadata.version("kvxfer"))
        raise typer.Exit


@app.callback()
def _kvxfer(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Move an LLM's KV cache from prefill workers to decode workers.

    Flags may be spelled with - or _. The launch line of FastDeploy's transfer benchmark works too:
    kvxfer --splitwise_role decode|prefill --decode_ip IP
    """


app.command()(daemons.decode)
app.command()(daemons.prefill)
app.command()(daemons.loopback)
app.command()(status.status)
app.command()(doctor.doctor)
app.command()(install_pyverbs.install_pyverbs)
bench.command()(bench_engines.ttft)
bench.command()(bench_engines.itl)
bench.command()(bench_prefixes.prefixes)
bench.command()(bench_prefixes.lookup)
bench.command()(bench_transfer.transfer)
bench.command()(bench_transfer.reference)
bench.command()(bench_transfer.prompt)
bench.command()(bench_transfer.overtake)
bench.command()(bench_transfer.convert)
bench.command()(bench_transfer.latency)
bench.command()(bench_transfer.requests)
bench.command()(bench_transfer.overlap)
bench.command()(bench_transfer.footprint)
bench.command()(bench_transfer.plan)
bench.command()(bench_transfer.serve)
bench.command()(bench_transfer.plot)
bench.command()(bench_rdma.rdma)
bench.command()(bench_kernels.kernels)
app.add_typer(bench, name="bench")
