"""Threads that wait for layers, move their fragments and report, all without the GIL.

The extension holds no policy, and builds and loads without CUDA or verbs.
"""

from enum import IntEnum


class EventKind(IntEnum):
    """What a native thread has to say; `outbox.h` explains each."""

    MOVED = 0
    STOPPED = 1
    REVOKED = 2
    BROKEN = 3
    VIOLATED = 4
    FAILED = 5
    PASSED = 6
