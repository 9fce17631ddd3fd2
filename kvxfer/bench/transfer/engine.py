"""A stand-in for an engine's compute: a fixed amount of work for each layer."""

from kvxfer.bench.transfer.side import timed


class Engine:
    """`work` is `python`, a loop that holds the GIL, or `kernel`, one on the current CUDA stream.

    The amount is set once, so whatever disturbs it later shows as a longer time.
    """

    def __init__(self, device: str, work: str, layer_seconds: float) -> None:
        self._cuda = None
        if work == "kernel":
            import torch

            self._cuda = torch.cuda
        self._device, self._steps = device, 1_000_000 if self._cuda else 50_000
        trial = min(timed(self.layer) + timed(self.finish) for _ in range(5))
        self._steps = int(self._steps * layer_seconds / trial)

    def layer(self) -> None:
        if self._cuda:
            self._cuda._sleep(self._steps)  # noqa: SLF001
        else:
            total = 0
            for step in range(self._steps):
                total ^= step

    def finish(self) -> None:
        if self._cuda:
            self._cuda.current_stream(self._device).synchronize()
