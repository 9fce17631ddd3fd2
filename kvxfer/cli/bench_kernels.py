"""`kvxfer bench kernels`."""

import contextlib
import enum
import json
import sys
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table


class Kernel(enum.StrEnum):
    store = enum.auto()
    append = enum.auto()
    positions = enum.auto()
    rope = enum.auto()
    rope_store = enum.auto()
    attention = enum.auto()
    decode = enum.auto()
    prompts = enum.auto()
    batches = enum.auto()
    fp8 = enum.auto()
    window = enum.auto()


class Dtype(enum.StrEnum):
    float16 = enum.auto()
    bfloat16 = enum.auto()
    float32 = enum.auto()


def kernels(
    kernel: Annotated[
        list[Kernel] | None, typer.Option(help="Only this kernel; may be repeated.")
    ] = None,
    seqlen: Annotated[int, typer.Option(min=1, help="Tokens in append's prefill batches.")] = 5000,
    batch_size: Annotated[
        int, typer.Option("--batch-size", "--batch_size", min=1, help="Requests in those batches.")
    ] = 8,
    page_len: Annotated[
        int | None,
        typer.Option(
            "--page-len",
            "--page_len",
            min=1,
            help="Page size; else 8 for attention and decode, and 16 for the rest.",
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            help="Else float16 for append, attention and decode, and bfloat16 for the rest."
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few shapes and small pools.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    head_dim: Annotated[int, typer.Option(min=1, max=512, help="Head size in attention.")] = 128,
) -> None:
    """Time the cache kernels beside plain torch, and FlashInfer and SGLang if installed."""
    if seqlen < batch_size:
        raise typer.BadParameter(
            f"must be at least --batch-size, {batch_size}", param_hint="--seqlen"
        )

    import torch

    from kvxfer.bench import kernels as bench

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        typer.echo("There is no GPU, so this times the CPU twins, on the quick shapes.", err=True)
    settings = bench.Settings(
        device=torch.device("cuda" if on_gpu else "cpu"),
        quick=quick or not on_gpu,
        seqlen=seqlen,
        batch_size=batch_size,
        page_len=page_len,
        dtype=getattr(torch, dtype) if dtype else None,
        head_dim=head_dim,
    )
    names = [name.value for name in Kernel if not kernel or name in kernel]
    try:
        # The peers' compilers print to stdout.
        with contextlib.redirect_stdout(sys.stderr):
            report = bench.run(settings, names, lambda name: print(f"Timing {name}"))
    except (bench.WrongResult, torch.OutOfMemoryError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps(report))
        return

    typer.echo(f"{report['device']}, torch {report['torch']}")
    typer.echo("Microseconds a call: median (p10-p90), and that time over kvxfer's.")
    console = Console(width=240, markup=False, highlight=False)  # never cut a figure short
    for name, summary in report["summary"].items():
        cases = [case for case in report["cases"] if case["kernel"] == name]
        console.print(_table(name, cases, summary, bench.OURS))


def _table(kernel: str, cases: list[dict[str, Any]], summary: dict[str, Any], ours: str) -> Table:
    names = [ours, *summary]
    table = Table(kernel, box=box.SIMPLE_HEAD)
    for heading in "GB/s", *names:
        table.add_column(heading, justify="right")

    for case in cases:
        results = case["results"]
        cells = (_time(results[name], name != ours) if name in results else "" for name in names)
        table.add_row(case["shape"], f"{results[ours]['gb_per_s']:,.1f}", *cells)
        for key, title in ("all_layers_us", "all layers"), ("eager_host_us", "host, eager"):
            if key in results[ours]:
                table.add_row(f"  {title}", "", *(f"{results[name][key]:,.1f}" for name in names))
    table.add_section()
    for key, title in ("geometric_mean", "geometric mean"), ("lowest", "lowest ratio"):
        table.add_row(title, "", "", *(f"{ratios[key]:.2f}x" for ratios in summary.values()))
    return table


def _time(result: dict[str, float], with_ratio: bool) -> str:
    text = "{median_us:.2f} ({p10_us:.2f}-{p90_us:.2f})" + (" {ratio:.2f}x" if with_ratio else "")
    return text.format_map(result)
