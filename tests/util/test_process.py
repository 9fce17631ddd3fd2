import os
import time
from contextlib import closing
from functools import partial

import pytest

from kvxfer.util.process import Child


class Stubborn(Exception):
    """Cannot be unpickled, like some libraries' exceptions."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Thing:
    pid, sleep, exit, number = map(staticmethod, (os.getpid, time.sleep, os._exit, int))

    def __init__(self, path):
        self.close = path.touch

    def refuse(self):
        raise Stubborn("this", "that")


@pytest.fixture
def start(tmp_path):
    make = partial(Thing, tmp_path / "closed")
    return lambda **options: closing(Child("the thing", make, "forkserver", **options))


def test_calls_run_in_the_child_which_outlives_their_errors_and_closes_its_object(start, tmp_path):
    with start() as child:
        with pytest.raises(ValueError, match="'x'"):
            child.call("number", "x")
        with pytest.raises(ChildProcessError, match="this and that"):
            child.call("refuse")
        assert child.call("pid") == child.process.pid
        child.close(60)
    assert (tmp_path / "closed").exists()


def test_a_child_that_dies_is_named_with_its_status(start):
    with start() as child:
        for call in ("exit", 3), ("pid",):
            with pytest.raises(ChildProcessError, match="the thing ended early, with status 3"):
                child.call(*call)


def test_an_error_that_is_not_passed_on_ends_the_child(start):
    with start(passed_on=()) as child, pytest.raises(ChildProcessError, match="status 1"):
        child.call("number", "x")


def test_a_silent_child_is_killed(start):
    with start(timeout=0.2) as child:
        with pytest.raises(ChildProcessError, match=r"did not answer in 0\.2 s"):
            child.call("sleep", 100)
        child.process.join(60)
        assert child.process.exitcode == -9
