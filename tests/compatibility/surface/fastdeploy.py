"""The `rdma_comm` module that FastDeploy imports, and its variables."""

import importlib
import os
import sys

import numpy as np

from tests.compatibility.surface.facts import variables_read
from tests.compatibility.surface.programs import PYTHON, free_port, output
from tests.compatibility.surface.signatures import module_names

RDMA_COMM_VARIABLES = """
    KVCACHE_DEBUG KVCACHE_IB_TIMEOUT KVCACHE_RDMA_GID_INDEX KVCACHE_RDMA_NICS
    KVCACHE_RELAX_ORDERING KVCACHE_SOCKET_IFNAME KVXFER_CHECKSUM KVXFER_CONNECT_TIMEOUT
    KVXFER_GPU_MEMORY KVXFER_INSECURE KVXFER_LISTEN_HOST KVXFER_MTU KVXFER_NICS KVXFER_PEER_TIMEOUT
    KVXFER_SECRET KVXFER_SECRET_FILE KVXFER_SERVICE_LEVEL KVXFER_SOCKET_DIR KVXFER_TCP_STREAMS
    KVXFER_TIMEOUT KVXFER_TRAFFIC_CLASS KVXFER_TRANSPORT
""".split()  # noqa: SIM905


def lines(folder):
    sys.path.insert(0, output(*PYTHON, "-m", "kvxfer.integrations.fastdeploy").strip())
    rdma_comm = importlib.import_module("rdma_comm")
    yield "cli python -m kvxfer.integrations.fastdeploy"
    k, v = np.zeros((2, 4096), np.uint8)
    with variables_read(RDMA_COMM_VARIABLES) as seen:
        os.environ["KVXFER_TRANSPORT"] = "tcp"
        pointers = [k.ctypes.data], [v.ctypes.data]
        end = rdma_comm.RDMACommunicator("decode", 0, str(free_port()), *pointers, 4, 1024)
        yield from (f"env rdma_comm {name}" for name in sorted(seen))
    yield from module_names(rdma_comm, [end])
    if hasattr(rdma_comm, "__version__"):
        yield "api rdma_comm.__version__ attribute"
