"""backport.py RELEASE COPY: copy a build of the first release, with today's benchmarks in it.

They drive the library through its public API, but borrow helpers from private modules that have
moved since. Only benchmarks and their commands are replaced, so the library stays as released.
"""

import re
import shutil
import sys
from pathlib import Path

TODAY = Path(__file__).resolve().parents[2] / "kvxfer"
CARRIED = (
    "bench/transfer/*.py",
    "bench/ttft/*.py",
    "bench/itl/*.py",
    "cli/bench_transfer.py",
    "cli/bench_engines.py",
    "util/process.py",
)
RENAMED = {
    r"kvxfer\.cache\.": "kvxfer.",
    r"kvxfer\.workload\.": "kvxfer.daemon.",
    r"kvxfer\.util\.forks": "kvxfer.forks",
    r"kvxfer\.util import": "kvxfer import",
    r'",".join\(place.settings.nics\)': 'place.settings.nics or ""',  # which is text there
    r"ttft\.router import": "ttft.mooncake_router import",
}
ADDED = {
    "settings.py": """
from dataclasses import dataclass

from kvxfer.daemon.settings import LinkSettings, OutputSettings


@dataclass(frozen=True, kw_only=True)
class EndpointSettings(LinkSettings):
    endpoint_options = LinkSettings.end_options


@dataclass(frozen=True, kw_only=True)
class CommandSettings(OutputSettings, EndpointSettings):
    pass
""",
    "bench/ttft/mooncake_router.py": Path(__file__).with_name("mooncake_router.py").read_text(),
    # These two are for shapes that it lacks.
    "bench/transfer/conversions.py": "Conversions = None\n",
    "bench/transfer/ranks.py": "Rank = None\n",
    "bench/transfer/remote.py": """
def RemoteWorker(*_):
    raise ValueError("a backported benchmark runs on one host")


serve_destinations = RemoteWorker
""",
}
COMMANDS = """
from kvxfer.cli import bench_engines

bench.command()(bench_transfer.prompt)
bench.command()(bench_transfer.overtake)
bench.command()(bench_engines.ttft)
bench.command()(bench_engines.itl)
"""


def backport(release, copy):
    shutil.copytree(release / "kvxfer", package := copy / "kvxfer")
    files = {}
    for source in (path for pattern in CARRIED for path in TODAY.glob(pattern)):
        text = source.read_text()
        for pattern, name in RENAMED.items():
            text = re.sub(pattern, name, text)
        files[str(source.relative_to(TODAY))] = text
    files["cli/app.py"] = (package / "cli/app.py").read_text() + COMMANDS
    for name, text in (files | ADDED).items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(text)


if __name__ == "__main__":
    backport(*map(Path, sys.argv[1:]))
