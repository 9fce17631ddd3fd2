"""Record a commit as a release, so that the tests in tests/compatibility hold later code to it."""

import argparse
import subprocess

from tests.compatibility import released
from tests.compatibility.surface.observing import observe

parser = argparse.ArgumentParser("python -m tests.compatibility.surface", description=__doc__)
parser.add_argument("commit", help="a hash, a tag or HEAD")
command = ["git", "rev-parse", "--verify", "--short=7", f"{parser.parse_args().commit}^{{commit}}"]
found = subprocess.run(command, cwd=released.ROOT, capture_output=True, text=True)
if found.returncode:
    parser.error("git knows no such commit")

commit = found.stdout.strip()
lines = set().union(*observe(released.tree(commit)).values())
record = released.RECORDS / f"{commit}.txt"
record.write_text("".join(f"{line}\n" for line in sorted(lines)))
print(f"recorded {len(lines)} lines in {record}")
