"""Simulated engines: real links and announcements, with no cache behind them."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from prometheus_client import CollectorRegistry

from kvxfer import PrefixNames, PrefixSharing
from kvxfer.prefixes.names import NAME_BYTES
from kvxfer.util.process import Child

BLOCK, PROMPT_TOKENS = 16, 2048
_PER_PROCESS = 20


class Crowd:
    """Each engine has a full cache of prompts that no other has."""

    def __init__(self) -> None:
        self._engines: list[tuple[PrefixSharing, deque[bytes]]] = []

    def open(self, count: int, tokens: int, peer: str) -> None:
        for _ in range(count):
            engine = PrefixSharing("127.0.0.1:1", BLOCK, peers=peer, registry=CollectorRegistry())
            prompts = deque(_new_prompt() for _ in range(max(tokens // PROMPT_TOKENS, 1)))
            engine.offer(_split(b"".join(prompts)))
            self._engines.append((engine, prompts))

    def hold(self, prompt: list[int]) -> None:
        """All of them offer this one too."""
        names = PrefixNames(prompt).names(BLOCK, len(prompt), BLOCK)
        for engine, _ in self._engines:
            engine.offer(names)

    def serve(self, rate: float, seconds: float) -> int:
        """Each takes `rate` prompts a second, and evicts as many. Returns their number."""
        began, count = time.monotonic(), 0
        while (now := time.monotonic()) < began + seconds:
            time.sleep(max(began + count / rate / len(self._engines) - now, 0))
            engine, prompts = self._engines[count % len(self._engines)]
            prompts.append(_new_prompt())
            engine.withdraw(_split(prompts.popleft()))
            engine.offer(_split(prompts[-1]))
            count += 1
        return count

    def close(self) -> None:
        for engine, _ in self._engines:
            engine.close()


@contextmanager
def crowds(count: int, tokens: int, peer: str) -> Iterator[list[Child]]:
    """Yield the processes of `count` engines that hold `tokens` each, and dial `peer`."""
    with ExitStack() as stack:
        children = []
        for first in range(0, count, _PER_PROCESS):
            children.append(stack.enter_context(closing(Child("simulated peers", Crowd))))
            children[-1].call("open", min(count - first, _PER_PROCESS), tokens, peer)
        yield children


def _new_prompt() -> bytes:
    return os.urandom(PROMPT_TOKENS // BLOCK * NAME_BYTES)


def _split(names: bytes) -> list[bytes]:
    return [names[at : at + NAME_BYTES] for at in range(0, len(names), NAME_BYTES)]
