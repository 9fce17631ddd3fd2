"""The releases that the current code must keep working with, and builds of them."""

import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RECORDS = Path(__file__).resolve().with_name("releases")
RELEASES = sorted(record.stem for record in RECORDS.glob("*.txt"))
FIRST = "9cd0f3b"


@functools.cache
def tree(commit=FIRST):
    """Build a release if need be, and return the folder to put on PYTHONPATH.

    An editable install, such as .venv's, can win over PYTHONPATH.
    """
    command = [ROOT / "scripts/build-released", commit]
    environment = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return Path(result.stdout.strip())
