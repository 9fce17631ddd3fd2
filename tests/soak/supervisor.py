"""Routes requests between the soak's workers, harms them, and keeps the books."""

import multiprocessing
import os
import random
import secrets
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from tests.soak import worker
from tests.soak.pool import MOST_BLOCKS, SPEC
from tests.soak.shared_files import DOMAIN, SharedFiles

PREFILLS, DECODES = 3, 2
FAULTS = {  # by weight
    "ctrl-c": 3,
    "kill": 4,
    "restart": 1,
    "pause": 3,
    "freeze": 2,
    "fork": 2,
    "move": 2,
    "rotate": 1,
}
EXPECTED = {"ok", "cancelled", "expired", "peer_lost", "link_lost", "closed", "interrupted"}
UNSEEN = "died", "interrupted"  # the worker never learnt how its transfer ended
MEMORY_SLACK_KIB = 8192  # allocators' arenas, which grow with threads and not with transfers


class Child:
    def __init__(self, context, name, setup):
        self.context, self.name, self.setup = context, name, setup
        self.jobs, self.next_host = set(), None
        self.start()

    def start(self):
        self.pipe, far = self.context.Pipe()
        self.process = self.context.Process(target=worker.main, args=(far, self.setup), daemon=True)
        self.process.start()
        far.close()
        self.state, self.since, self.thaw_at = "starting", time.monotonic(), None

    def tell(self, *message):
        self.pipe.send(message)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def end(self, *, kill):
        self.state, self.since = "ending", time.monotonic()
        self.signal(signal.SIGKILL) if kill else self.tell("close")

    @property
    def host(self):
        return self.setup.listen.partition(":")[0]

    @property
    def address(self):
        """By name, which is how its peers know it."""
        return self.setup.listen.replace(self.host, self.name + DOMAIN)

    @property
    def has_room(self):
        return self.state == "up" and len(self.jobs) < worker.WINDOW


@dataclass
class Request:
    ends: tuple[Child, Child]
    hung_at: float
    outcomes: dict[Child, str] = field(default_factory=dict)


class Soak:
    """The first prefill and the first decode are never killed, so that their leaks add up."""

    def __init__(self, options):
        self.options, self.random = options, random.Random(options.seed)
        self.requests, self.started = {}, 0
        self.outcomes, self.faults, self.interrupted = Counter(), Counter(), Counter()
        self.rotation, self.rotate_at = [], 0
        self.wrong, self.hung, self.problems = [], [], []
        self.children, self.answers = [], {}
        self.unit = options.patience

    def run(self):
        began, folder = time.monotonic(), tempfile.TemporaryDirectory(prefix="soak-")
        self.files = SharedFiles(Path(folder.name))
        try:
            self._start_children()
            # The first fifth fills what is bounded: arenas, thread pools, remembered ids.
            self._work(self.options.transfers // 5, self.options.faults // 5)
            before = None if self._spoiled else self._census()
            self._work(self.options.transfers, self.options.faults)
            after = None if self._spoiled else self._census()
        finally:
            for child in self.children:
                child.process.kill()
                child.process.join()
            folder.cleanup()
        return self._report(before, after, time.monotonic() - began)

    @property
    def _spoiled(self):
        return self.wrong or self.hung or self.problems

    def _start_children(self):
        options, pid = self.options, os.getpid()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.soak.worker", "tests.endpoint.faults.preload"])
        # Loopback addresses of our own, so that nobody takes a port while its worker restarts.
        self.hosts = [f"127.{n + (pid >> 16)}.{pid >> 8 & 255}.{pid & 255}" for n in (1, 65, 129)]
        self.files.set_secrets(secrets.token_hex(16))
        common = {
            "listen": f"{self.hosts[0]}:0",
            "transport": options.transport,
            "device": "cuda" if options.transport == "cuda-ipc" else options.device,
            "files": self.files,
            "peer_timeout": self.unit,
            "fencing": options.fencing,
        }
        for kind, count in (("prefill", PREFILLS), ("decode", DECODES)):
            for index in range(count):
                # One prefill's pool cannot be mapped, and another asks for checksums.
                private = index == 2 and common["device"] == "cpu"
                checksum = index == 1 and kind == "prefill" and options.fencing
                setup = worker.Setup(
                    kind == "prefill", private=private, checksum=checksum, **common
                )
                self.children.append(Child(context, f"{kind}{index}", setup))
        self.prefills, self.decodes = self.children[:PREFILLS], self.children[PREFILLS:]
        self.immortal = self.prefills[0], self.decodes[0]
        self._settle()

    def _work(self, transfers, faults):
        while not self._spoiled and (self.started < transfers or self.faults.total() < faults):
            due = min((self.started + 1) * (faults + 1) // transfers, faults)
            if self.faults.total() < due:
                self._harm()
            prefills, decodes = (
                [child for child in side if child.has_room]
                for side in (self.prefills, self.decodes)
            )
            if prefills and decodes:
                self._dispatch(self.random.choice(prefills), self.random.choice(decodes))
            else:
                self._listen()
        self._settle()

    def _dispatch(self, prefill, decode):
        rng, self.started = self.random, self.started + 1
        name, tokens = f"r{self.started}", rng.randint(1, MOST_BLOCKS * SPEC.block_size)
        skip = rng.choices([0, rng.randint(0, tokens), tokens], [90, 8, 2])[0]
        span = 0.01 * self.unit  # of a prefill
        ready_at = [rng.uniform(0, span) * (rng.random() < 0.3) for _ in range(SPEC.num_layers)]
        has_payload, decode_dials = rng.random() < 0.2, rng.random() < 0.3
        sides = [(prefill, decode, not decode_dials), (decode, prefill, decode_dials)]
        for child, other, dials in rng.sample(sides, 2):
            timeout = rng.uniform(1e-4, span) if rng.random() < 0.01 else self.unit
            cancel_at = rng.uniform(0, 2 * span) if rng.random() < 0.07 else None
            peer = other.address if dials else None
            job = worker.Job(name, peer, tokens, skip, has_payload, timeout, ready_at, cancel_at)
            child.jobs.add(name)
            child.tell("start", job)
        # Its deadline, a freeze or two, the fence, and a busy host.
        self.requests[name] = Request((prefill, decode), time.monotonic() + 15 * self.unit)

    def _harm(self):
        kind = self.random.choices(list(FAULTS), list(FAULTS.values()))[0]
        kind = next((each for each in FAULTS if not self.faults[each]), kind)  # each comes once
        spared = self.immortal if kind in ("kill", "restart", "move") else ()
        well = [c for c in self.children if c.state == "up" and not c.thaw_at]
        victims = [child for child in well if child.jobs and child not in spared]
        if not victims or len(well) < len(self.children) - 1:
            return
        if kind == "rotate" and self.rotation:
            return
        child = self.random.choice(victims)
        self.faults[kind] += 1
        if kind in ("kill", "restart"):
            child.end(kill=kind == "kill")
        elif kind == "move":
            child.next_host = self.random.choice([h for h in self.hosts if h != child.host])
            child.end(kill=self.random.random() < 0.5)
        elif kind == "ctrl-c":
            child.signal(signal.SIGINT)
        elif kind == "fork":  # every other child outlasts heartbeats, and perhaps its parent
            child.tell("fork", self.faults[kind] % 2 * 3 * self.unit, 10 * self.unit)
        elif kind == "rotate":
            self.rotation = self.files.rotation()
        else:  # a freeze outlasts deadlines and heartbeats; a pause does not
            span = (1.3, 2.0) if kind == "freeze" else (0.01, 0.3)
            child.thaw_at = time.monotonic() + self.unit * self.random.uniform(*span)
            child.signal(signal.SIGSTOP)

    def _rotate(self):
        """Take the next step. After the last, a worker restarts, and knows only the new secret."""
        newcomer = self.decodes[-1]
        if len(self.rotation) == 1 and (newcomer.state != "up" or newcomer.thaw_at):
            return
        self.files.set_secrets(*self.rotation.pop(0))
        self.rotate_at = time.monotonic() + 1.5 * self.unit
        if not self.rotation:
            newcomer.end(kill=False)

    def _listen(self):
        by_pipe = {child.pipe: child for child in self.children}
        for pipe in wait(list(by_pipe), 0.01):
            try:
                kind, *args = pipe.recv()
            except (EOFError, ConnectionError):
                self._died(by_pipe[pipe])
            else:
                getattr(self, f"_on_{kind}")(by_pipe[pipe], *args)
        now = time.monotonic()
        if self.rotation and now > self.rotate_at:
            self._rotate()
        for child in self.children:
            if child.thaw_at and now > child.thaw_at:
                child.thaw_at = None
                child.signal(signal.SIGCONT)
            if child.state != "up" and now > child.since + 60 * self.unit:
                self.hung.append(f"{child.name} is still {child.state}")
        name, oldest = next(iter(self.requests.items()), (None, None))
        if oldest and now > oldest.hung_at:
            self.hung += [f"{name} at {c.name}" for c in oldest.ends if c not in oldest.outcomes]

    def _died(self, child):
        child.process.join()
        if child.state != "ending" or child.process.exitcode not in (0, -signal.SIGKILL):
            self.problems.append(f"{child.name} died by itself: {child.process.exitcode}")
        for name in list(child.jobs):
            self._record(child, name, "died")
        child.pipe.close()
        if child.next_host:  # its name follows only once it is up
            self.immortal[child in self.prefills].tell("find", child.address, 30 * self.unit)
            listen = child.setup.listen.replace(child.host, child.next_host)
            child.setup, child.next_host = child.setup._replace(listen=listen), None
        child.start()

    def _on_up(self, child, address):
        child.state, child.setup = "up", child.setup._replace(listen=address)
        self.files.set_host(child.name, child.host)

    def _on_interrupted(self, child, call):
        self.interrupted[call] += 1

    def _on_problem(self, child, what):
        self.problems.append(f"{child.name}: {what}")

    def _on_wrong(self, child, what):
        self.wrong.append(f"{child.name}: {what}")

    def _on_answer(self, child, answer):
        self.answers[child] = answer

    def _on_ended(self, child, name, outcome, message):
        if outcome not in EXPECTED:
            self.problems.append(f"{name} at {child.name}: {message}")
        self._record(child, name, outcome)

    def _record(self, child, name, outcome):
        child.jobs.remove(name)
        request = self.requests[name]
        request.outcomes[child] = outcome
        for other in request.ends if outcome in UNSEEN else ():
            # As a router would, mostly; the rest are left to their deadlines.
            if other.state == "up" and other is not child and self.random.random() < 0.8:
                other.tell("cancel", name)
        if len(request.outcomes) == 2:
            sent, received = map(request.outcomes.get, self.requests.pop(name).ends)
            self.outcomes[received] += 1
            # The control tells no peer of a failure, and is to be caught by its bytes.
            if sent == "ok" and received not in ("ok", *UNSEEN) and self.options.fencing:
                self.wrong.append(f"{name} succeeded at its sender, but ended as {received}")

    def _settle(self):
        while not self._spoiled and (
            self.requests
            or self.rotation
            or any(c.state != "up" or c.thaw_at for c in self.children)
        ):
            self._listen()

    def _ask(self, questions):
        self.answers, deadline = {}, time.monotonic() + 120 * self.unit
        for child, question in questions.items():
            child.tell(*question)
        while len(self.answers) < len(questions):
            assert time.monotonic() < deadline and not self.problems, self.problems
            self._listen()
        return self.answers

    def _census(self):
        """Open every link, and count what each worker holds once that has stopped changing."""
        links = {
            child: ("connect", [other.address for other in others])
            for side, others in ((self.prefills, self.decodes), (self.decodes, self.prefills))
            for child in side
        }
        last = None
        for _ in range(20):
            self._ask(links)
            self._ask(dict.fromkeys(self.prefills, ("open_channels",)))
            time.sleep(1.1 + self.unit / 4)  # an offer that nobody took outlives its sender by 1 s
            counts = self._ask(dict.fromkeys(self.children, ("census",)))
            steady = {child: each | {"memory_kib": 0} for child, each in counts.items()}
            if steady == last:
                break
            last = steady
        return {child.name: counts[child] for child in self.children}

    def _report(self, before, after, seconds):
        held = {}
        for child in self.immortal if after else ():
            first, last = before[child.name], after[child.name]
            held[child.name] = {
                key: [first[key], last[key]]
                for key in ("descriptors", "mappings", "workers", "memory_kib")
            }
            for key, (a, b) in held[child.name].items():
                if b > a + MEMORY_SLACK_KIB * (key == "memory_kib"):
                    self.problems.append(f"{child.name}'s {key} grew from {a} to {b}")
        leaked = sum(each["blocks"] + each["transfers"] for each in (after or {}).values())
        if not self._spoiled and 2 * self.outcomes["ok"] < self.started:
            self.problems.append("fewer than half of the transfers succeeded")
        return {
            "passed": not (self._spoiled or leaked),
            "transport": self.options.transport,
            "seed": self.options.seed,
            "seconds": round(seconds, 1),
            "transfers": self.started,
            "outcomes": dict(self.outcomes.most_common()),
            "faults": dict(self.faults.most_common()),
            "interrupted": dict(self.interrupted.most_common()),
            "wrong": self.wrong,
            "hung": self.hung,
            "leaked": leaked,
            "problems": self.problems,
            "held": held,
        }
