"""An endpoint's NICs: which can be used now, and which of those it offers a peer."""

import logging
import threading
from collections.abc import Collection
from typing import NamedTuple

from kvxfer.errors import SetupError
from kvxfer.transport.base import Resources
from kvxfer.transport.rdma import gpu
from kvxfer.transport.rdma.library import protect_from_forks
from kvxfer.transport.rdma.nic import Nic
from kvxfer.transport.rdma.nic_info import NicInfo
from kvxfer.transport.rdma.pool import Pool, Registration
from kvxfer.transport.rdma.ports import MAX_NICS, Port, list_ports, named_ports
from kvxfer.transport.rdma.rings import Rings
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer.rdma"))


class Offered(NamedTuple):
    nic: Nic
    info: NicInfo
    registration: Registration


class Survey(NamedTuple):
    offered: list[Offered]
    expected: int
    """How many would be offered if none of the nearest were down."""
    has_more: bool
    """A wide survey would look at further NICs."""
    problems: list[str]
    """Why others are not offered."""

    def complaint(self) -> str:
        return f"no RDMA port can be used: {'; '.join(self.problems)}"


class Nics:
    """Raises SetupError if no NIC opens, or the pool cannot be registered. Any thread may use it.

    A NIC is opened, and the pool registered with it, only once it is the nearest that works.
    """

    def __init__(self, resources: Resources) -> None:
        self._resources, memory, network = resources, resources.memory, resources.network
        self._named = named_ports(network.nics)
        ports = self._named or list_ports()
        if all(port.unsupported for port in ports):
            raise SetupError(f"{ports[0].name}: {ports[0].unsupported}")  # and pyverbs is no help
        protect_from_forks()
        self._bus_id = None if memory.gpu is None or self._named else gpu.bus_id(memory.gpu)
        self._open: dict[Port, Nic] = {}
        self._removed: list[Nic] = []  # closed last, as paths may still hold their objects
        self._distances: dict[Port, int] = {}  # of those that have ever opened
        self._lock = threading.Lock()
        self.rings = Rings(memory.gpu, network)
        receives = resources.progress_table is None
        self._pool = Pool(memory, self.rings, network.gpu_memory, writable=receives)
        try:
            self.first = self.survey(strict=True)
            if not self._open:
                raise SetupError(self.first.complaint())
        except BaseException:
            self.close()
            raise

    def survey(
        self, *, wide: bool = False, in_use: Collection[str] = (), strict: bool = False
    ) -> Survey:
        """Offer the nearest NICs that can be used, and those `in_use`; or with `wide`, all.

        If `strict`, a failure to register the pool is raised, and not just noted.
        """
        offered: list[Offered] = []
        problems, has_more = [], False
        with self._lock:
            for distance, port in self._by_distance():
                wanted = wide or not offered or distance == self._distances[offered[0].nic.port]
                if len(offered) == MAX_NICS or not (wanted or port.name in in_use):
                    has_more = True
                    continue
                info = None
                try:
                    nic = self._nic(port)
                    self._distances[port] = distance
                    info = nic.info()
                    registration = self._pool.on(nic)
                except SetupError as error:
                    if strict and info:
                        raise
                    problems.append(str(error))
                    continue
                further = distance - min(self._distances.values())
                info = info._replace(distance=further, way=registration.way)
                offered.append(Offered(nic, info, registration))
            distances = list(self._distances.values())
        expected = min(distances.count(min(distances, default=0)), MAX_NICS)
        return Survey(offered, expected, has_more, problems)

    def close(self) -> None:
        with self._lock:
            self._pool.close()
            for nic in (*self._open.values(), *self._removed):
                nic.close()
            self._open.clear()
            self._removed.clear()
            self.rings.close()

    def _by_distance(self) -> list[tuple[int, Port]]:
        """Devices come and go, so sysfs is read anew. A pod finds all of its host's there."""
        ports = self._named or dict.fromkeys([*list_ports(), *self._distances])
        return sorted(((self._distance(port), port) for port in ports), key=lambda each: each[0])

    def _distance(self, port: Port) -> int:
        if port in self._distances or not self._bus_id:
            return self._distances.get(port, 0)
        return port.distance(self._bus_id)

    def _nic(self, port: Port) -> Nic:
        if (nic := self._open.get(port)) and nic.removed:
            log.warning("%s was reset or removed", port.name)
            self._pool.forget(nic)
            self._removed.append(self._open.pop(port))
        if port not in self._open:
            self._open[port] = Nic(port, self._resources.network, self._resources.problems)
        return self._open[port]
