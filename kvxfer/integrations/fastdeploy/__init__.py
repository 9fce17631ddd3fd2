"""FastDeploy's `rdma_comm`, over kvxfer's transports. docs/fastdeploy.md is its manual.

Nothing here is public but the module `rdma_comm`, found in `FOLDER`.
"""

from pathlib import Path

FOLDER = Path(__file__).resolve().with_name("path")
