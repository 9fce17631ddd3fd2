"""Threads that wait for layers, move their fragments and post events, all without the GIL.

Native code applies rules whose parameters Python sets, in `transport/tuning.py`. It builds and
loads without CUDA or verbs.
"""
