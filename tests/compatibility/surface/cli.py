"""The command line: its commands and flags, their variables, and the keys of `--config`."""

import contextlib
import io
import json
import re
from collections import defaultdict

from tests.compatibility.surface.dry_run import dry_run, run_kvxfer
from tests.compatibility.surface.help_text import entries, flag_lines, flags
from tests.compatibility.surface.programs import PYTHON, output

# These are in no help, so each is tried by its documented name.
BENCH_MODULES = ("kvxfer.bench.attached", "kvxfer.bench.fastdeploy", "kvxfer.bench.vllm_worker")
LAUNCH_LINE = {"decode_ip": "127.0.0.1", "decode_zmq_port": "1", "decode_rdma_port": "2"}


def commands(path=()):
    status, text, _ = dry_run(*path, "--help")
    if not status and len(path) < 4:
        yield path, text
        for name, _ in entries(text, "commands"):
            yield from commands((*path, name))


def lines(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        run_kvxfer(["--help"])  # so that the children need not import it each time
    settings = {}
    for path, text in commands():
        command, found = " ".join(("kvxfer", *path)), list(flags(text))
        yield from flag_lines(command, text)
        if any(flag == "--config" for flag, *_ in found):
            names = {flag[2:]: rest for flag, *rest in found if re.match("--(?!no-|help)", flag)}
            variables = [f"KVXFER_{name.upper().replace('-', '_')}" for name in names]
            yield from (f"env {command} {v}" for v in dry_run(*path, candidates=variables)[2])
            settings = {name: (path, *rest) for name, rest in names.items()} | settings
    yield from toml_keys(folder / "probe.toml", settings)

    if not dry_run("decode", "--num_layers", "2", "--help")[0]:
        yield "cli kvxfer takes flags spelled with _"
    for role in ("decode", "prefill"):
        for flag, value in LAUNCH_LINE.items():
            if not dry_run("--splitwise_role", role, f"--{flag}", value, "--help")[0]:
                yield f"cli kvxfer --splitwise_role {role} --{flag} VALUE"
    for module in BENCH_MODULES:
        with contextlib.suppress(RuntimeError):
            yield from flag_lines(f"python -m {module}", output(*PYTHON, "-m", module, "--help"))


def toml_keys(file, settings):
    def run(command, text):
        file.write_text(text)
        return dry_run(*command, "--config", str(file))

    def refuses(command, text):
        status, said, _ = run(command, text)
        return bool(status) and file.name in said

    def accepted(command, values):
        """A run takes 0.2 s, so keys are tried together, and split only if the command stops."""
        text = "".join(f"{key} = {value}\n" for key, value in values)
        if len(values) == 1:
            return [] if refuses(command, text) else values
        if not run(command, text)[0]:
            return values
        half = len(values) // 2
        return accepted(command, values[:half]) + accepted(command, values[half:])

    assert refuses(["decode"], "no-such-key = 1"), "an unknown key must stop the command"
    batches = defaultdict(list)
    for key, (command, takes, choices, default) in settings.items():
        value = json.dumps(default or next(iter(choices), "1") if takes else True)
        for spelling in {key, key.replace("-", "_")}:
            batches[command, spelling == key].append((spelling, value))
    for (command, _), values in batches.items():
        yield from (f"toml key {key}" for key, _ in accepted(command, values))
    for table in sorted({command[0] for command, *_ in settings.values()} | {"doctor"}):
        good, bad = (f'[{table}]\ntransport = "{value}"' for value in ("tcp", "?"))
        if not refuses([table], good) and refuses([table], bad):
            yield f"toml table [{table}]"
