"""Fills `Settings` classes from flags, then `KVXFER_*` variables, then a TOML file."""

import functools
import inspect
import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from kvxfer.cli import logs
from kvxfer.settings import CommandSettings
from kvxfer.util import variables
from kvxfer.util.fields import TEXTS, Field, Settings, dashed, kind_of, nearest, parse, variable

Found = dict[str, tuple[str, Any]]
"""For a field's name: where its value stands, and the value."""
SECTIONS = ("decode", "prefill", "loopback", "doctor", "status")
_KEYS: set[str] = set()  # of every command
_METAVARS = {int: "N", float: "NUMBER", Path: "PATH"}
_CONFIG = "Settings in TOML. KVXFER_* variables override them, and flags override both."


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a typer command `--config`, and a flag for each field of its `settings` parameter.

    Logging is set up as they say. Its other parameters are left to typer:

        @with_settings
        def latency(settings: EndpointSettings, requests: int = 2000) -> None: ...
    """
    parameters = dict(inspect.signature(command, eval_str=True).parameters)
    group = parameters.pop("settings").annotation
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters.values()]
    flags = [_flag(field) for field in flag_fields(group)]
    _KEYS.update(flag.name for flag in flags)
    option = typer.Option(envvar="KVXFER_CONFIG", show_envvar=False, metavar="FILE", help=_CONFIG)
    exposed = [*own, *flags, _parameter("config", Annotated[Path | None, option])]

    @functools.wraps(command)
    def run(config: Path | None, **given: Any) -> None:
        saved: Found = {}
        if config:
            saved = read_config(config, command.__name__)
            saved = _with_paths_found(saved, group, config.parent)
        settings = resolve(group, given, saved)
        if isinstance(settings, CommandSettings):
            logs.configure(settings.log_format, settings.log_level)
        variables.warn_of_unknown()
        command(settings, **{name: given[name] for name in parameters})

    run.__signature__ = inspect.Signature(exposed)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in exposed}
    return run


def flag_fields(group: type[Settings]) -> list[Field]:
    return [field for field in fields(group) if field.metadata["flag"]]


def resolve(group: type[Settings], flags: dict[str, Any], saved: Found) -> Settings:
    """Take each field from the first source that has it. A bad value is named with its source."""
    known = {field.name: field for field in flag_fields(group)}
    given = [(n, f"--{dashed(n)}", flags[n]) for n in known if flags.get(n) not in (None, [], ())]
    rivals = {name for name, field in known.items() if field.metadata["exclusive"]}
    if len(both := [flag for name, flag, _ in given if name in rivals]) > 1:
        raise ValueError(f"give only one of {' and '.join(both)}")
    names = {name: variable(field) for name, field in known.items()}
    given += [(n, each, text) for n, each in names.items() if (text := variables.given(each))]
    given += [(name, *entry) for name, entry in saved.items() if name in known]
    values: dict[str, Any] = {}
    for name, source, value in given:
        if values.keys().isdisjoint(rivals if name in rivals else [name]):
            values[name] = parse(known[name], source, value)
    return group(**values)


def read_config(path: Path, command: str) -> Found:
    """Return a file's settings for one command, those of its own table first.

    One file can serve every command: each passes over the keys of the others, and a table named
    after a command overrides the top level.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"cannot read --config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8, as TOML must be: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # Quoted in ASCII, which shows a pasted no-break space or curly quote for what it is.
        at = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(at[1]) - 1]) if at else ""
        raise ValueError(f"{path} is not valid TOML: {error}{line}") from None

    def read(table: dict[str, Any]) -> Found:
        found = {}
        for key, value in table.items():
            name = key.lower().replace("-", "_")
            if name not in _KEYS:
                raise ValueError(f"{path}: unknown key {key!r}{nearest(name, _KEYS)}")
            if name in found:
                raise ValueError(f"{path}: {key!r} is set twice")
            found[name] = (f"{key} in {path}", value)
        return found

    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    for name in tables.keys() - set(SECTIONS):
        raise ValueError(f"{path}: unknown table {name!r}{nearest(name, SECTIONS, cutoff=0)}")
    sections = {name: read(table) for name, table in tables.items()}
    top = read({key: value for key, value in document.items() if key not in tables})
    own = sections.get(command, {})
    return own | {name: entry for name, entry in top.items() if name not in own}


def _with_paths_found(saved: Found, group: type[Settings], folder: Path) -> Found:
    """Look in a file's `folder` for each of its relative paths that leads nowhere from here."""
    found = dict(saved)
    for field in fields(group):
        source, value = saved.get(field.name, ("", None))
        is_path = kind_of(field) is Path or field.metadata["names_path"]
        if is_path and isinstance(value, str) and (text := value.strip()):
            needed = Path(text).parent if field.metadata["created"] else Path(text)
            if not os.path.exists(needed) and os.path.exists(folder / needed):
                found[field.name] = source, str(folder / Path(text))
    return found


def _flag(field: Field) -> inspect.Parameter:
    kind, about, name = kind_of(field), field.metadata, dashed(field.name)
    help = about["help"]
    if about["choices"]:
        help += f" One of {', '.join(map(str, about['choices']))}."
    if field.default and field.default is not MISSING:
        help += f" Default: {field.default}."
    metavar = about["metavar"] or _METAVARS.get(kind, "TEXT")
    option = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        help=help,
        metavar=None if kind is bool else metavar,
        show_default=False,
    )
    given: Any = bool if kind is bool else list[str] if kind == TEXTS else str
    return _parameter(field.name, Annotated[given | None, option])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
