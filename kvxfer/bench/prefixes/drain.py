"""A peer that fetches one prefix from a vLLM server again and again, into host memory."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

from kvxfer import Duplex, Fetch, KVCache, PrefixNames, PrefixSharing, SetupError
from kvxfer.bench.prefixes.lookup import wait_for
from kvxfer.control.remote import RemoteEndpoint
from kvxfer.integrations.vllm.prefix_names import context

Moved = list[tuple[float, float, int]]
"""When each fetch began and ended, and its bytes."""


class Drain:
    """It lives in a process of its own, so that the holder's is the only one at work on the GPU."""

    def __init__(self) -> None:
        self._stack, self._stop = ExitStack(), threading.Event()
        self._thread = self._stack.enter_context(ThreadPoolExecutor(1))

    def open(self, holder: str, prompt: list[int]) -> None:
        self._names, self._length = PrefixNames(prompt, context(None, None)), len(prompt)
        self._sharing = PrefixSharing("127.0.0.1:1", 1, peers=holder, timeout=30)
        self._stack.enter_context(self._sharing)
        wait_for(lambda: self._sharing.find(self._names, 0, len(prompt)), "nothing is offered")
        fetch = self._find()
        with RemoteEndpoint(fetch.source[0]) as worker:
            spec = worker.spec
        if len(fetch.source) > 1 or len(spec.held_groups) > 1:
            raise SetupError("the holder's slowdown is measured with one rank and one cache group")
        self._blocks = range(spec.held_groups[0].entries(fetch.num_tokens))
        self._duplex = Duplex(KVCache.allocate(spec, len(self._blocks)), transport="tcp")
        self._stack.enter_context(self._duplex)
        self._fetch()

    def play(self) -> None:
        self._stop.clear()
        self._playing: Future[Moved] = self._thread.submit(self._play)

    def pause(self) -> Moved:
        self._stop.set()
        return self._playing.result()

    def close(self) -> None:
        self._stop.set()
        self._stack.close()

    def _play(self) -> Moved:
        moved = []
        while not self._stop.is_set():
            began, nbytes = time.monotonic(), self._fetch()
            moved.append((began, time.monotonic(), nbytes))
        return moved

    def _find(self) -> Fetch:
        if not (fetch := self._sharing.find(self._names, 0, self._length)):
            raise SetupError("the holder has lost the prefix")
        return fetch

    def _fetch(self) -> int:
        fetch = self._find()
        fetch.start(0)
        with self._duplex.expect(
            fetch.id,
            self._blocks,
            fetch.num_tokens,
            timeout=fetch.timeout,
            tag=fetch.name,
            source=fetch.source,
        ) as transfer:
            while not transfer.done:
                if fetch.hopeless:
                    raise SetupError("the holder has refused the prefix: give it a larger cache")
                with suppress(TimeoutError):
                    transfer.wait(1)
            transfer.wait()
        fetch.finish()
        return transfer.nbytes
