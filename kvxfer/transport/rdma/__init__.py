"""RDMA between hosts: one-sided writes over RC queue pairs. `docs/rdma.md` describes it."""

from kvxfer.transport.rdma.transport import Rdma

__all__ = ["Rdma"]
