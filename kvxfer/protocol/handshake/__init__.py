"""A transfer's way to success: offer, grant, move, confirm, acknowledge.

It holds each transfer's phases and access. It knows nothing of admission, expiry, retries or
fencing: where one of those is needed, it leaves a notice for the `Machine` around it.
"""
