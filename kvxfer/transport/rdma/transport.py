"""The RDMA transport: how two endpoints turn their NICs into a channel."""

import logging

from kvxfer.errors import SetupError
from kvxfer.transport.base import Builder, Channel, Exchange, Resources, Transport
from kvxfer.transport.rdma.nics import Nics
from kvxfer.transport.rdma.paths import Paths
from kvxfer.transport.rdma.ports import check_active
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer.rdma"))


class Rdma(Transport):
    """It exists though every port is down, as one may come up."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._nics, network = Nics(resources), resources.network
        for nic, *_ in self._nics.first.offered:
            log.info("%s uses %s", nic.port.name, nic.port.describe_gid(network.gid_index))
        for problem in self._nics.first.problems:
            log.log(logging.WARNING if network.nics else logging.INFO, "%s", problem)

    def check(self) -> None:
        if not self._nics.first.offered:
            check_active(self.resources.network.nics)
            raise SetupError(self._nics.first.complaint())

    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        return await Paths(self._nics, builder).open(exchange)

    def close(self) -> None:
        self._nics.close()
