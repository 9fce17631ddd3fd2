"""section NAME BUILD FILE: write the lines of one section to a file, in a process of its own."""

import importlib
import sys
from pathlib import Path

import kvxfer

if __name__ == "__main__":
    name, build, file = sys.argv[1], *map(Path, sys.argv[2:])
    assert Path(kvxfer.__file__).parents[1] == build, f"{kvxfer.__file__} is not in {build}"
    lines = importlib.import_module(f"{__package__}.{name}").lines(file.parent)
    file.write_text("\n".join(lines))
