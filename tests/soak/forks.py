"""A worker's forked child, which tries to use what it has inherited."""

import os
import select
import signal
import time
import traceback


def misuse_in_a_child(calls, close, linger, patience):
    """Return what went wrong in a child: each of `calls` must raise ValueError, but not `close`.

    The child lives for `linger` seconds more, even if its parent dies.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody has to wait for it
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, f"{_misuse(calls, close)}\n".encode())
            time.sleep(linger)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], patience)[0]:
            os.kill(pid, signal.SIGKILL)
            return "it hung"
        return (pipe.read(1 << 16) or b"it died").decode().strip()


def _misuse(calls, close):
    try:
        accepted = [call for call in calls if not is_refused(call)]
        close()
    except Exception:
        return traceback.format_exc()
    return f"{accepted} did not raise" if accepted else ""


def is_refused(call):
    try:
        call()
    except ValueError as error:
        return "fork" in str(error)
    return False
