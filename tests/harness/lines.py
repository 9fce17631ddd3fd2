"""Counts the lines of kvxfer that run, to show without a clock that a step walks no table."""

import os
import sys
import threading
from contextlib import contextmanager

import kvxfer

_SOURCE = os.path.dirname(kvxfer.__file__)
_POLLING = os.path.join(_SOURCE, "control")  # whose lines depend on how long a step takes


class Lines:
    """It sees the thread that enters it, and the threads that start until it is left."""

    def __init__(self):
        self.count, self._counting = 0, False

    def __enter__(self):
        self._before = threading.gettrace()
        threading.settrace(self._trace)
        return self

    def __exit__(self, *_):
        threading.settrace(self._before)

    @contextmanager
    def counting(self):
        before, self.count, self._counting = sys.gettrace(), 0, True
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(before)
            self._counting = False

    def _trace(self, frame, event, _):
        path = frame.f_code.co_filename
        if not self._counting or not path.startswith(_SOURCE) or path.startswith(_POLLING):
            return None
        self.count += event == "line"
        return self._trace
