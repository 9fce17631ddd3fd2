"""Which transport two endpoints should use, and the words for why."""

from enum import Enum


class Mode(Enum):
    """Who moves the bytes through a channel."""

    PULL = "the receiver reads the sender's pool and progress table by itself"
    STREAM = "the sender sends frames, which the receiver writes into its pool"
    WRITE = "the sender writes the receiver's pool, until it has drained or is fenced"
