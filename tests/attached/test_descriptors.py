"""A program, or its daemon, that runs out of file descriptors."""

import itertools
import os
import resource
import uuid
from concurrent.futures import ThreadPoolExecutor

import kvxfer
from kvxfer.util.process import Child
from tests.attached import services
from tests.attached.services import move
from tests.endpoint.faults import scarcity
from tests.endpoint.faults.scarcity import held_by_process as held
from tests.harness.endpoints import CONTEXT, PATIENCE, until


class Program:
    def attach_with_ever_more(self, folder, role):
        """Return the errors that came before there were enough descriptors to move a cache."""
        other = "decode" if role == "prefill" else "prefill"
        errors, services.new_id = [], lambda: uuid.uuid4().hex  # other processes count too
        with kvxfer.attach(folder / other) as peer:

            def attach_and_move():
                with kvxfer.attach(folder / role) as client:
                    move(**{role: client, other: peer})

            attach_and_move()  # so that all is imported
            baseline = held()
            for free in range(100):
                scarcity.leave_free(free)
                try:
                    attach_and_move()
                    return errors
                except kvxfer.SetupError as error:
                    errors.append(str(error))
                finally:
                    scarcity.give_back()
                    until(lambda: all(n <= baseline[key] for key, n in held().items()), 10)


def test_each_descriptor_of_a_program_may_be_the_one_too_many(pair):
    for role in "prefill", "decode":
        child = Child("a program", Program, CONTEXT.get_start_method())
        try:
            child.pipe.send(("attach_with_ever_more", (pair.folder, role), {}))
            assert child.pipe.poll(2 * PATIENCE)
            errors, failure = child.pipe.recv()
        finally:
            child.process.kill()
        assert not failure and errors and all(map(scarcity.names_the_fix, errors))


def test_each_descriptor_that_a_daemon_needs_for_a_program_may_be_the_one_too_many(pair):
    prefill, daemon = pair.attach("prefill"), pair.daemons["decode"]
    pid, limits = daemon.process.pid, resource.getrlimit(resource.RLIMIT_NOFILE)

    def leave_free(count):
        used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
        unused = (fd for fd in itertools.count() if fd not in used)
        limit = next(itertools.islice(unused, count, None))
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))

    with ThreadPoolExecutor(1) as threads:
        try:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
            waiting = threads.submit(pair.attach, "decode")
            daemon.logged("cannot accept a program.*RLIMIT_NOFILE")
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        move(prefill, waiting.result(PATIENCE))
    for free in range(1, 5):
        try:
            leave_free(free)
            pair.attach("decode")
        except kvxfer.SetupError as error:
            assert scarcity.names_the_fix(error) and free < 4
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        move(prefill, pair.attach("decode"))
