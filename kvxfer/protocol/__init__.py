"""A transfer's life: reserve, grant, stream, confirm, fence.

These modules only decide. Time, messages and channels come from outside, so a test can drive both
ends with a fake clock and any order of events.
"""
