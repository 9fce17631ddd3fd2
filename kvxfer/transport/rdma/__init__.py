"""RDMA between hosts: one-sided writes over RC queue pairs. `docs/rdma.md` describes it."""
