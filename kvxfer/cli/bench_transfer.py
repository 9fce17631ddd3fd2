"""The `kvxfer bench` commands that move a cache."""

import json
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from kvxfer.cli.options import with_settings
from kvxfer.settings import CommandSettings, EndpointSettings
from kvxfer.workload.settings import PATTERNS

if TYPE_CHECKING:
    from kvxfer.bench.transfer.experiments import Bench

T = TypeVar("T")
log = logging.getLogger(__name__)
BESIDE = ("limits", "nixl", "mooncake", "nixl-threads", "checksum", "none")
_MOST_TOKENS = 2**20

To = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Send to `kvxfer bench serve` on another host."),
]
Beside = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help=f"What else to measure, of {', '.join(BESIDE)}. Default: the first three, where"
        " installed. NIXL and Mooncake listen on every interface, with no secret.",
    ),
]
Patterns = Annotated[str, typer.Option(metavar="LIST", help="Where a request's blocks lie.")]
Runs = Annotated[int, typer.Option(min=1, help="How often to time each result.")]
Seconds = Annotated[float, typer.Option(min=0.001, help="About how long to time each result.")]


@with_settings
def transfer(
    settings: CommandSettings,
    fragments: Annotated[
        str, typer.Option(metavar="LIST", help="Sizes of one block of K or V.")
    ] = "256,1KiB,4KiB,16KiB,64KiB,256KiB,1MiB",
    patterns: Patterns = "contiguous,scattered",
    concurrency: Annotated[str, typer.Option(metavar="LIST", help="Transfers at once.")] = "1,4",
    size: Annotated[str, typer.Option(help="Of a transfer, which has 32 layers.")] = "64MiB",
    seconds: Seconds = 1.0,
    beside: Beside = None,
    to: To = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it.")] = None,
) -> None:
    """Sweep fragment size, pattern and concurrency, beside the host's limit, NIXL and Mooncake."""
    from kvxfer.bench.transfer.plot import check_plottable, draw

    if plot:
        check_plottable(plot)
    if save and not save.parent.is_dir():
        raise ValueError(f"cannot write {save}: there is no folder {save.parent}")
    report = _bench(settings, to, beside).sweep(
        _listed("fragments", fragments, _size),
        _listed("patterns", patterns, _one_of(PATTERNS)),
        _listed("concurrency", concurrency, _count),
        _listed("size", size, _size)[0],
        seconds,
    )
    try:
        _show(report, settings)
    finally:
        if save:
            save.write_text(json.dumps(report, indent=1) + "\n")
    if plot:
        draw([report], plot)


@with_settings
def reference(
    settings: CommandSettings,
    patterns: Patterns = "contiguous,scattered",
    seconds: Seconds = 5.0,
    beside: Beside = None,
    to: To = None,
) -> None:
    """The reference workload beside the host's limit and the peers, and the cost of `ready`."""
    chosen = _listed("patterns", patterns, _one_of(PATTERNS))
    _show(_bench(settings, to, beside).reference(chosen, seconds), settings)


@with_settings
def latency(
    settings: CommandSettings,
    requests: Annotated[int, typer.Option(min=1, max=20_000, help="How many to time.")] = 2000,
    idle: Annotated[
        int,
        typer.Option(
            min=0,
            max=12_000,
            help="Time kvxfer again beside so many transfers with no layer ready.",
        ),
    ] = 0,
    beside: Beside = None,
    to: To = None,
) -> None:
    """Time a request of one block and one layer (32 KiB), from `send` to its acknowledgement."""
    if idle and to:
        raise ValueError("give only one of --idle and --to")
    _show(_bench(settings, to, beside).latency(requests, idle), settings)


@with_settings
def prompt(
    settings: CommandSettings,
    tokens: Annotated[
        str, typer.Option(metavar="LIST", help="Prompts' lengths.")
    ] = "128,1024,8192",
    runs: Runs = 11,
) -> None:
    """Time one prompt of Llama-3-8B as an engine sees it, idle and beside busy Python loops."""
    lengths = _listed("tokens", tokens, partial(_count, most=_MOST_TOKENS))
    _show(_bench(settings, None, "none").prompt(lengths, runs), settings)


@with_settings
def overtake(
    settings: CommandSettings,
    tokens: Annotated[
        int, typer.Option(min=1, max=_MOST_TOKENS, help="The long prompt's length.")
    ] = 32768,
    runs: Runs = 5,
) -> None:
    """Time 128 tokens that are sent 10 ms after a long prompt, and what they cost the long one."""
    _show(_bench(settings, None, "none").overtake(tokens, runs), settings)


@with_settings
def convert(
    settings: CommandSettings,
    tokens: Annotated[
        int,
        typer.Option(min=256, max=_MOST_TOKENS, help="A prompt's length. 1,024 count as a state."),
    ] = 8192,
    only: Annotated[str, typer.Option(help="Time only the conversions with these words.")] = "",
    runs: Runs = 11,
) -> None:
    """Time conversions between shapes and into fp8, each beside a transfer between like shapes."""
    from kvxfer.bench.transfer.conversions import CASES

    if not (names := [name for name in CASES if only in name]):
        raise ValueError(f"--only takes a part of one of {'; '.join(CASES)}, not {only!r}")
    _show(_bench(settings, None, "none").convert(names, tokens, runs), settings)


@with_settings
def requests(
    settings: CommandSettings,
    senders: Annotated[str, typer.Option(metavar="LIST", help="Sending processes.")] = "4,64",
    seconds: Seconds = 2.0,
    to: To = None,
) -> None:
    """Count the one-block requests that one receiver takes a second. Pools default to the CPU."""
    if settings.device == "auto" and settings.transport != "cuda-ipc":
        settings = replace(settings, device="cpu")
    crowds = _listed("senders", senders, _count)
    _show(_bench(settings, to, "none").requests(crowds, seconds), settings)


@with_settings
def overlap(
    settings: CommandSettings,
    compute: Annotated[
        float, typer.Option(min=0.01, max=100, help="A layer's compute time over its travel time.")
    ] = 1.5,
    iterations: Annotated[int, typer.Option(min=1, help="Prefills with and without sending.")] = 9,
    to: To = None,
) -> None:
    """Show how much of a transfer is left after the last layer, and how much an engine slows."""
    _show(_bench(settings, to, "none").overlap("scattered", compute, iterations), settings)


@with_settings
def footprint(settings: CommandSettings, seconds: Seconds = 5.0) -> None:
    """Show each side's memory beyond its pool, at two pool sizes, and its CPU use while idle."""
    _show(_bench(settings, None, "none").footprint(seconds), settings)


def plan(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Time the planning of long requests between unlike shapes."""
    from kvxfer.bench.planning import measure

    rows = [measure(tokens, layers) for layers in (8, 80) for tokens in (2**14, 2**17, 2**20)]
    table = ("{tokens:>8} tokens, {layers:>2} layers: {ms:.2f} ms".format(**row) for row in rows)
    print(json.dumps({"rows": rows}) if as_json else "\n".join(table))


@with_settings
def serve(
    settings: EndpointSettings,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:9883",
) -> None:
    """Be the receiving host for benchmarks that are given --to, until stopped.

    Each benchmark opens further ports, and callers choose how much memory it takes.
    """
    from kvxfer.bench.transfer.remote import serve_destinations

    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    serve_destinations(listen, settings, stop)


def plot(
    reports: Annotated[list[Path], typer.Argument(help="JSON from `kvxfer bench transfer`.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")],
) -> None:
    """Draw saved sweeps side by side."""
    from kvxfer.bench.transfer.plot import check_plottable, draw

    check_plottable(out)
    sweeps = []
    for path in reports:
        try:
            sweeps.append(json.loads(path.read_bytes()))
            if sweeps[-1]["benchmark"] != "transfer":
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not the JSON of `kvxfer bench transfer`") from None
    draw(sweeps, out)


def _bench(settings: CommandSettings, to: str | None, beside: str | None) -> "Bench":
    from kvxfer.bench.transfer.experiments import Bench, installed

    names = BESIDE[:3] if beside is None else _listed("beside", beside, _one_of(BESIDE))
    for name in names:
        if not installed(name):
            if beside:
                raise ValueError(f"--beside names {name}, which is not installed")
            log.info("%s is not installed, and is left out", name)
    return Bench(settings, to, [name for name in names if name != "none" and installed(name)])


def _show(report: dict[str, Any], settings: CommandSettings) -> None:
    from kvxfer.bench.transfer.tables import lines

    print(json.dumps(report) if settings.json else "\n".join(lines(report)), flush=True)
    if any(row.get("verified") is False for row in report["rows"]):
        log.error("some data arrived wrong")
        raise typer.Exit(1)


def _listed(flag: str, text: str, read: Callable[[str], T]) -> list[T]:
    try:
        return list(dict.fromkeys(read(item.strip()) for item in text.split(",")))
    except ValueError as error:
        raise ValueError(f"--{flag} takes {error}, not {text!r}") from None


def _one_of(names: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"any of {', '.join(names)}")
        return text.lower()

    return read


def _count(text: str, most: int = 512) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise ValueError(f"whole numbers from 1 to {most}")
    return int(text)


def _size(text: str) -> int:
    from kvxfer.daemon.node import parse_size

    try:
        if size := parse_size(text):
            return size
    except ValueError:
        pass
    raise ValueError("sizes such as 256 or 16KiB")
