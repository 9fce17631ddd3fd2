"""Benchmarks, each beside its peers or the hardware's limit in the same run."""
