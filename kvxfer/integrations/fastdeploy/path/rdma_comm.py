"""FastDeploy's `rdma_comm`, provided by kvxfer."""

from kvxfer.integrations.fastdeploy.communicator import RDMACommunicator
from kvxfer.metrics import version

__all__ = ["RDMACommunicator"]
__version__ = version()
