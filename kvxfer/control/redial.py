"""What the dialing of connections and that of TCP streams share."""

import asyncio
import errno
import os
import socket

from kvxfer.control.address import family_of
from kvxfer.util import forks

REDIAL_SECONDS = 1.5
"""After this much silence, another attempt starts. TCP's own retries come ever more rarely."""


def retry_pause(seconds_so_far: float) -> float:
    """How long to wait after a failed attempt: briefly at first, as a peer may just be starting."""
    return min(max(seconds_so_far / 10, 0.05), 0.5)


async def connect(ip: str, port: int) -> socket.socket:
    """Return a connected, non-blocking socket, or raise OSError.

    uvloop's `sock_connect` goes through libuv's resolver threads, which never end.
    """
    loop, stream = asyncio.get_running_loop(), socket.socket(family_of(ip))
    try:
        forks.close_in_children(stream.fileno())
        stream.setblocking(False)
        address = socket.getaddrinfo(ip, port)[0][4] if "%" in ip else (ip, port)
        if (number := stream.connect_ex(address)) == errno.EINPROGRESS:
            settled = asyncio.Event()
            loop.add_writer(stream.fileno(), settled.set)
            try:
                await settled.wait()
            finally:
                loop.remove_writer(stream.fileno())
            number = stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if number:
            raise OSError(number, os.strerror(number))
    except BaseException:
        stream.close()
        raise
    return stream
