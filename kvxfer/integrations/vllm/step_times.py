"""How long the engine's steps take, which says what a fetch saves and what it costs."""

import time
from collections.abc import Callable
from typing import Any

_PROMPT_TOKENS = 16  # a request with as many in one step is not just generating


class StepTimes:
    """on_prompts: gets the tokens and the seconds of each step that has computed a prompt."""

    def __init__(
        self, on_prompts: Callable[[int, float], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_prompts, self._clock = on_prompts, clock
        self._planned: dict[int, float] = {}  # by the identity of vLLM's SchedulerOutput
        self._ended_at = self._latest = self._total = 0.0

    @property
    def computing(self) -> bool:
        return bool(self._planned)

    def planned(self, output: Any) -> None:
        if output.num_scheduled_tokens:
            self._planned[id(output)] = self._clock()

    def ended(self, output: Any) -> None:
        if (began := self._planned.pop(id(output), None)) is None:
            return
        now, counts = self._clock(), output.num_scheduled_tokens.values()
        # Steps overlap, and one begins to compute when the one before it has ended.
        self._latest, self._ended_at = now - max(began, self._ended_at), now
        self._total += self._latest
        if max(counts) >= _PROMPT_TOKENS and self._latest > 0:
            self._on_prompts(sum(counts), self._latest)

    def mark(self) -> tuple[float, float]:
        return self._clock(), self._total

    def since(self, mark: tuple[float, float]) -> float:
        """What a load has taken, without the steps that it only waited for: one at each end."""
        waited = min(self._total - mark[1], 2 * self._latest)
        return max(self._clock() - mark[0] - waited, 0)
