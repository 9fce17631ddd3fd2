"""The count of indices that were out of range."""

import threading

import torch

from kvxfer.kernels import _launch

_lock = threading.Lock()
_cpu_count = 0


def out_of_range_count(device: torch.device | str | int, reset: bool = False) -> int:
    """Return how many out-of-range indices the kernels have met on `device`.

    A call that writes rows counts each row that it skipped; attention counts a bad entry once or
    more. The count runs from the last `reset`. On a GPU this waits for all queued work, so keep it
    out of graph captures and hot loops.
    """
    global _cpu_count
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CPU or CUDA device, not {device}")
    with _lock:
        if device.type == "cuda":
            return _launch.read_counters(device, reset)
        count = _cpu_count
        if reset:
            _cpu_count = 0
        return count


def count_on_cpu(bad: torch.Tensor) -> None:
    global _cpu_count
    count = int(bad.sum())
    with _lock:
        _cpu_count += count
