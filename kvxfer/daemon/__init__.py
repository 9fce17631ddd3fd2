"""The prefill and decode daemons, and the workloads that they run."""
