"""The command `status`."""

import json
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kvxfer.cli.options import with_settings
from kvxfer.daemon.settings import DEFAULT_ADDRESS
from kvxfer.errors import SetupError, printable
from kvxfer.util.fields import Settings, setting

Status = dict[str, Any]
_PATIENCE_SECONDS = 3
_MOST_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """Of `kvxfer status`, which asks in one of three ways."""

    socket: Path | None = setting(None, "Its --socket.", exclusive=True)
    metrics: str | None = setting(
        None, "Its --metrics, from its own host.", metavar="HOST:PORT", exclusive=True
    )
    to: str = setting(DEFAULT_ADDRESS, "Its --listen.", metavar="HOST:PORT", exclusive=True)
    secret_file: Path | None = setting(None, "For --to. Default: $KVXFER_SECRET.")
    json: bool = setting(False, "One JSON object a line.")
    watch: bool = setting(False, "Keep showing it until Ctrl-C.")
    interval: float = setting(1.0, "Seconds, for --watch.", low=0.001)


@with_settings
def status(settings: StatusSettings) -> None:
    """Show a running daemon's peers, transports, transfers and pool."""
    from rich.console import Console
    from rich.live import Live

    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe gets whole lines
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        show: Any = console.print
        if settings.watch and console.is_terminal and not settings.json:
            live = stack.enter_context(Live(console=console, auto_refresh=False))
            show = partial(live.update, refresh=True)
        for found in stack.enter_context(closing(_ask(settings))):
            if settings.json:
                print(json.dumps(found), flush=True)
            else:
                show(_render(found))
            if not settings.watch:
                return
            time.sleep(settings.interval)


def _ask(settings: StatusSettings) -> Generator[Status, None, None]:
    """Yield the daemon's status, as often as it is wanted."""
    while settings.socket:
        yield _from_socket(settings.socket)
    while settings.metrics:
        yield _from_web(settings.metrics)
    from kvxfer.control import remote

    with remote.RemoteEndpoint(settings.to, settings.secret_file, _PATIENCE_SECONDS) as daemon:
        while True:
            yield daemon.call(remote.Status(), _PATIENCE_SECONDS)


def _from_socket(path: Path) -> Status:
    from kvxfer.attached import messages, unix

    hello = unix.greet(path, messages.Report, _PATIENCE_SECONDS)
    hello.connection.close()
    return dict(hello.answer.status)


def _from_web(address: str) -> Status:
    from http.client import HTTPConnection, HTTPException

    from kvxfer.control.address import parse_address

    try:
        with closing(HTTPConnection(*parse_address(address), timeout=_PATIENCE_SECONDS)) as web:
            web.request("GET", "/status")
            response = web.getresponse()
            body = response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise SetupError(f"no daemon serves --metrics on {address}: {printable(error)}") from None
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
        *status.get("problems", ()),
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
