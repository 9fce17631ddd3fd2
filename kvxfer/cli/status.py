"""The command `status`."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from kvxfer.daemon.settings import DEFAULT_ADDRESS
from kvxfer.errors import SetupError, printable
from kvxfer.util import checks

Status = dict[str, Any]
_PATIENCE_SECONDS = 3
_MOST_ROWS = 20


def status(
    socket: Annotated[Path | None, typer.Option(metavar="PATH", help="Its --socket.")] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Its --metrics, from its own host.")
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help=f"Its --listen. Default: {DEFAULT_ADDRESS}."),
    ] = None,
    secret_file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="For --to. Default: $KVXFER_SECRET.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(metavar="NUMBER", help="Seconds, for --watch.")] = 1,
) -> None:
    """Show a running daemon's peers, transports, transfers and pool."""
    from rich.console import Console
    from rich.live import Live

    checks.seconds("--interval", interval)
    if sum(place is not None for place in (socket, metrics, to)) > 1:
        raise ValueError("give only one of --socket, --metrics and --to")
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe gets whole lines

    with _reader(socket, metrics, to, secret_file) as read, suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                while True:
                    live.update(_render(read()), refresh=True)
                    time.sleep(interval)
        while True:
            if as_json:
                print(json.dumps(read()), flush=True)
            else:
                console.print(_render(read()))
            if not watch:
                return
            time.sleep(interval)


@contextmanager
def _reader(
    socket: Path | None, metrics: str | None, to: str | None, secret_file: Path | None
) -> Iterator[Callable[[], Status]]:
    if socket is not None:
        yield lambda: _from_socket(socket)
    elif metrics is not None:
        yield lambda: _from_web(metrics)
    else:
        from kvxfer.control.remote import Caller

        with Caller(to or DEFAULT_ADDRESS, secret_file, _PATIENCE_SECONDS) as caller:
            yield lambda: caller.call({"op": "status"}, _PATIENCE_SECONDS)["result"]


def _from_socket(path: Path) -> Status:
    from kvxfer.attached.unix import greet

    hello = greet(path, "status", _PATIENCE_SECONDS)
    hello.connection.close()
    return dict(hello.answer["status"])


def _from_web(address: str) -> Status:
    from http.client import HTTPConnection, HTTPException

    from kvxfer.control.address import parse_address

    connection = HTTPConnection(*parse_address(address), timeout=_PATIENCE_SECONDS)
    try:
        connection.request("GET", "/status")
        response = connection.getresponse()
        body = response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise SetupError(f"no daemon serves --metrics on {address}: {printable(error)}") from None
    finally:
        connection.close()
    with suppress(ValueError):
        if response.status == 200 and isinstance(found := json.loads(body), dict):
            return found
    raise SetupError(f"{address} answers {response.status}: {printable(body.strip(), 200)}")


def _render(status: Status) -> Any:
    from rich.console import Group
    from rich.text import Text

    pool = status["pool"]
    state = "unhealthy" if not status["healthy"] else "draining" if status["draining"] else "ready"
    where = f" at {status['address']}" if status["address"] else ""
    lines = (
        f"{status['role']}{where}: {state}",
        f"pool: {pool['free_blocks']} of {pool['blocks']} blocks free,"
        f" {pool['bytes'] / 2**20:,.1f} MiB on {pool['device']}, {pool['waiting']} waiting",
    )
    peers = [
        (
            peer["address"],
            f"{peer['tp_rank']} of {peer['tp_size']}",
            peer["transport"],
            ", ".join(f"{nic} {moved / 1e9:.2f} GB" for nic, moved in peer["nics"].items()),
            peer["why"],
        )
        for peer in status["peers"]
    ]
    oldest = sorted(status["transfers"], key=lambda transfer: -transfer["seconds"])
    transfers = [(each["id"], each["state"], f"{each['seconds']:.2f}") for each in oldest]
    parts = [
        *(Text(printable(line)) for line in lines),
        *_table(("peer", "rank", "transport", "NICs", "why"), peers),
        *_table(("transfer", "state", "seconds"), transfers),
    ]
    if "programs" in status:
        keys = ("pid", "state", "blocks", "transfers")
        programs = [[program[key] for key in keys] for program in status["programs"]]
        parts += _table(("program", *keys[1:]), programs)
    return Group(*parts)


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> list[Any]:
    from rich.table import Table
    from rich.text import Text

    if not rows:
        return [Text(f"\nno {heads[0]}s")]
    table = Table(*heads, box=None, pad_edge=False)
    for row in rows[:_MOST_ROWS]:
        table.add_row(*(Text(printable(cell)) for cell in row))  # as Text, which is never markup
    more = len(rows) - _MOST_ROWS
    return [Text(), table, *([Text(f"and {more} more: see --json")] if more > 0 else [])]
