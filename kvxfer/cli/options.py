"""Fills `Settings` classes from flags, then `KVXFER_*` variables, then a TOML file."""

import difflib
import functools
import inspect
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args

import typer

from kvxfer.daemon.settings import Settings

SECTIONS = ("decode", "prefill", "loopback", "doctor")
_TEXTS = tuple[str, ...]
_METAVARS = {int: "N", float: "NUMBER", Path: "PATH"}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_CONFIG = typer.Option(
    envvar="KVXFER_CONFIG",
    show_envvar=False,
    metavar="FILE",
    help="Settings in TOML. KVXFER_* variables override them, and flags override both.",
)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a typer command `--config`, and a flag for each field of its `Settings` parameters.

    Its other parameters are left to typer:

        @with_settings
        def doctor(link: LinkSettings, to: str | None = None) -> None: ...
    """
    parameters = inspect.signature(command, eval_str=True).parameters.values()
    groups = {
        p.name: p.annotation
        for p in parameters
        if inspect.isclass(p.annotation) and issubclass(p.annotation, Settings)
    }
    exposed = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in groups]
    exposed += [_flag(field) for group in groups.values() for field in fields(group)]
    exposed.append(_parameter("config", Annotated[Path | None, _CONFIG]))

    @functools.wraps(command)
    def run(config: Path | None, **flags: Any) -> None:
        saved = read_config(config, command.__name__) if config else {}
        filled = {
            name: resolve(group, {f.name: flags.pop(f.name) for f in fields(group)}, saved)
            for name, group in groups.items()
        }
        command(**flags, **filled)

    run.__signature__ = inspect.Signature(exposed)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in exposed}
    return run


def resolve(
    group: type[Settings], flags: dict[str, Any], saved: dict[str, tuple[str, Any]]
) -> Settings:
    """Take each field from the first source that has it. A bad value is named with its source."""
    values = {}
    for field in fields(group):
        variable = f"KVXFER_{field.name.upper()}"
        if flags.get(field.name) not in (None, [], ()):
            source, value = f"--{_dashed(field.name)}", flags[field.name]
        elif os.environ.get(variable):
            source, value = variable, os.environ[variable]
        elif field.name in saved:
            source, value = saved[field.name]
        else:
            continue
        values[field.name] = _convert(field, source, value)
    return group(**values)


def read_config(path: Path, command: str) -> dict[str, tuple[str, Any]]:
    """Return a file's settings for one command, each as (where it stands, value).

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
    known = _field_names(Settings)

    def read(table: dict[str, Any]) -> dict[str, tuple[str, Any]]:
        found = {}
        for key, value in table.items():
            name = key.lower().replace("-", "_")
            if name not in known:
                raise ValueError(f"{path}: unknown key {key!r}{_nearest(name, known)}")
            if name in found:
                raise ValueError(f"{path}: {key!r} is set twice")
            found[name] = (f"{key} in {path}", value)
        return found

    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    for name in tables.keys() - set(SECTIONS):
        raise ValueError(f"{path}: unknown table {name!r}{_nearest(name, SECTIONS, cutoff=0)}")
    sections = {name: read(table) for name, table in tables.items()}
    top = read({key: value for key, value in document.items() if key not in tables})
    return top | sections.get(command, {})


def _convert(field: Field[Any], source: str, value: Any) -> Any:
    kind, about = _kind(field), field.metadata
    if kind == _TEXTS:
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    # Through text, so that a file's 1.5 or true is no more an integer than a flag's.
    text = (",".join(map(str, value)) if isinstance(value, list) else str(value)).strip()
    if about["choices"]:
        options = {_dashed(str(choice)).lower(): choice for choice in about["choices"]}
        if (key := _dashed(text).lower()) in options:
            return options[key]
        names = [str(choice) for choice in about["choices"]]
        wanted, hint = f"one of {', '.join(names)}", _nearest(text, names)
    elif kind is bool:
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        wanted, hint = "true or false", ""
    elif kind in (int, float):
        try:
            if about["low"] <= kind(text) <= about["high"]:
                return kind(text)
        except ValueError:
            pass
        noun = "an integer" if kind is int else "a number"
        wanted, hint = f"{noun} from {about['low']} to {about['high']}", ""
    elif text:
        return Path(text).expanduser() if kind is Path else text
    else:
        wanted, hint = "given a value", ""
    raise ValueError(f"{source} must be {wanted}, not {value!r}{hint}")


def _flag(field: Field[Any]) -> inspect.Parameter:
    kind, about, name = _kind(field), field.metadata, _dashed(field.name)
    help = about["help"]
    if about["choices"]:
        help += f" One of {', '.join(map(str, about['choices']))}."
    if field.default:
        help += f" Default: {field.default}."
    metavar = about["metavar"] or _METAVARS.get(kind, "TEXT")
    option = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        help=help,
        metavar=None if kind is bool else metavar,
        show_default=False,
    )
    given: Any = bool if kind is bool else list[str] if kind == _TEXTS else str
    return _parameter(field.name, Annotated[given | None, option])


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _kind(field: Field[Any]) -> Any:
    if isinstance(field.type, UnionType):
        return next(kind for kind in get_args(field.type) if kind is not NoneType)
    return field.type


def _field_names(group: type[Settings]) -> set[str]:
    return {f.name for f in fields(group)}.union(*map(_field_names, group.__subclasses__()))


def _nearest(text: str, options: Iterable[str], cutoff: float = 0.4) -> str:
    by_key = {option.lower(): option for option in options}
    close = difflib.get_close_matches(text.lower(), by_key, n=1, cutoff=cutoff)
    return f"; did you mean {by_key[close[0]]!r}?" if close else ""


def _dashed(name: str) -> str:
    return name.replace("_", "-")
