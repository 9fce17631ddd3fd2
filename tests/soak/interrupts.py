"""Ctrl-C for a worker, which raises inside kvxfer's calls and never in the soak's own books."""

import random
import signal
from pathlib import Path

import kvxfer

PRODUCT = f"{Path(kvxfer.__file__).parent}/"
BURST = 20  # KeyboardInterrupts for each SIGINT


class Interrupts:
    """A worker is seldom in a call when SIGINT comes, so a timer repeats it at random moments."""

    def __init__(self):
        self._owed = 0
        signal.signal(signal.SIGINT, self._begin)
        signal.signal(signal.SIGALRM, self._strike)

    def call(self, function, *args, **kwargs):
        """Like calling `function`, which may raise KeyboardInterrupt."""
        if self._owed:  # a call takes from a microsecond to some hundreds
            signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-6, -3.5))
        return function(*args, **kwargs)

    def _begin(self, number, frame):
        self._owed += BURST
        self._strike(number, frame)

    def _strike(self, _, frame):
        in_product = False
        while frame and frame.f_code is not Interrupts.call.__code__:
            in_product |= frame.f_code.co_filename.startswith(PRODUCT)
            frame = frame.f_back
        if frame and in_product and self._owed:
            self._owed -= 1
            raise KeyboardInterrupt
