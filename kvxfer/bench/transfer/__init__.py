"""Transfer benchmarks: kvxfer beside the host's limits and other libraries, in one run.

Each endpoint is a `Side` in a process of its own (`workers`), on this host or another (`remote`).
`pair` times one workload between two of them, and `experiments` chooses the workloads.
"""
