"""A process that runs one build of kvxfer, and the test's handles on the ends in it."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

from tests.compatibility.released import environment
from tests.harness.endpoints import Remote

START_SECONDS = 300


class Build(Remote):
    """Has the methods of `driver.Driver`. Unlike a Remote, it shares no import with the test."""

    def __init__(self, folder):
        self.folder, self._started = folder, False
        self._pipe, far = Pipe()
        with far:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tests.compatibility.driver", str(far.fileno())],
                env=environment(folder),
                pass_fds=[far.fileno()],
            )

    def end(self, *args, **kwargs):
        """Open a `driver.End`."""
        if not self._started:
            assert self._pipe.poll(START_SECONDS), f"{self.folder} did not start"
            self._started = self._pipe.recv()
        index = self.open(*args, **kwargs)
        homes = {Path(file).is_relative_to(self.folder / "kvxfer") for file in self.modules()}
        assert homes == {True}, f"not all from {self.folder}: {self.modules()}"
        return End(self, index)

    def close_ends(self):
        if self._started:
            self.close_all()

    @contextmanager
    def frozen(self):
        try:
            self.freeze()
            yield
        finally:
            self.thaw()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class End:
    """Has the methods of `driver.End`."""

    def __init__(self, build, index):
        self.build, self._index = build, index
        self.address = self.api("address")

    def __getattr__(self, name):
        return partial(self.build.call, self._index, name)
