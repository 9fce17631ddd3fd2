"""Waiting, for code that runs beside a release. The harness imports the current internals."""

import time

PATIENCE = 120


def until(condition):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s in vain for {condition}"
        time.sleep(0.02)
    return value
