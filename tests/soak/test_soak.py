"""A short soak on each transport, and the control that shows that a soak can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.endpoint.faults.support import SECOND
from tests.soak.supervisor import FAULTS


def soak(transport, transfers, faults, *more):
    command = [sys.executable, "-m", "tests.soak", f"--transport={transport}", *more]
    command += [f"--transfers={transfers}", f"--faults={faults}", f"--patience={SECOND}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["passed"])
    return report


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_short_soak_has_nothing_wrong_hung_or_leaked(transport):
    report = soak(transport, 1500, len(FAULTS))
    assert report["passed"], report
    assert report["transfers"] >= 1500 and report["faults"] == dict.fromkeys(FAULTS, 1)
    assert report["interrupted"]


def test_without_fencing_the_soak_catches_corruption():
    report = soak("shm", 20_000, 20, "--no-fencing")
    assert any("wrong bytes" in each or "written" in each for each in report["wrong"]), report
