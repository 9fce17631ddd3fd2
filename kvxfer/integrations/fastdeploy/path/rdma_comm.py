"""FastDeploy's `rdma_comm`, provided by kvxfer."""

from kvxfer.integrations.fastdeploy.communicator import RDMACommunicator
from kvxfer.util.version import __version__ as __version__

__all__ = ["RDMACommunicator"]
