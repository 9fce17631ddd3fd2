"""GPU memory in which paths pack small fragments, so that those never cross to the host."""

import logging
from contextlib import ExitStack

from kvxfer.errors import SetupError
from kvxfer.settings import Network
from kvxfer.transport import tuning
from kvxfer.transport.rdma import gpu
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer.rdma"))


class Rings:
    """Allocated at once, as an engine may fill the GPU before peers come. Any thread may use it."""

    def __init__(self, device: int | None, network: Network) -> None:
        self.ranges: list[tuple[int, int]] = []
        """The (address, size) to register, if there is any."""
        self._free: list[int] = []
        self._memory = None
        count = (network.gpu_packing_mib << 20) // tuning.RDMA_RING_BYTES
        if device is None or network.gpu_memory == "staged" or not count:
            return
        try:
            self._memory = memory = gpu.DeviceMemory(device, count * tuning.RDMA_RING_BYTES)
        except SetupError as error:
            log.warning("small fragments are packed in host memory: %s", error)
            return
        self.ranges = [(memory.address, memory.size)]
        self._free = [memory.address + i * tuning.RDMA_RING_BYTES for i in range(count)]

    def take(self, undo: ExitStack, size: int) -> int | None:
        """Lend a ring's address until `undo` closes. None if none is free, or large enough."""
        if size > tuning.RDMA_RING_BYTES:
            return None
        try:
            address = self._free.pop()
        except IndexError:
            return None
        undo.callback(self._free.append, address)
        return address

    def close(self) -> None:
        self._memory = None
