"""The releases that the current code must keep working with, and builds of them."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RECORDS = HERE / "releases"
RELEASES = sorted(record.stem for record in RECORDS.glob("*.txt"))
FIRST = "9cd0f3b"


@functools.cache
def tree(commit=FIRST):
    """Build a release if need be, and return the folder to put on PYTHONPATH.

    An editable install, such as .venv's, can win over PYTHONPATH: see `environment`.
    """
    command = [ROOT / "scripts/build-released", commit]
    env = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return Path(result.stdout.strip())


def environment(folder):
    """The variables with which `python -P` and its children import the kvxfer in a folder."""
    settings = ("KVXFER_", "KVCACHE_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    path = os.pathsep.join(map(str, [ROOT / "tests/harness/startup", folder, ROOT]))
    return kept | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}


def planted(folder, copy, pattern, replacement):
    """Copy a build, with a regular expression replaced in all its Python. Returns the copy."""
    shutil.copytree(folder / "kvxfer", copy / "kvxfer")
    changes = 0
    for source in copy.rglob("*.py"):
        text, count = re.subn(pattern, replacement, source.read_text())
        if count:
            source.write_text(text)
        changes += count
    assert changes, f"nothing in {folder} matches {pattern}"
    return copy
