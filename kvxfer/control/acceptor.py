"""Accepting connections, without spinning when descriptors have run out."""

import asyncio
import logging
import socket
import socketserver
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from kvxfer.util import descriptors, forks
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
PAUSE_SECONDS = 0.1
_WARNING_SECONDS = 60


class AcceptWarning:
    """Says why a listener cannot accept, once a minute."""

    def __init__(self, whom: str) -> None:
        self._whom, self._quiet_until = whom, 0.0

    def give(self, error: OSError) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARNING_SECONDS
            why = descriptors.shortage_behind(error) or error.strerror
            log.warning("cannot accept %s: %s", self._whom, why)


class RestingServer(socketserver.TCPServer):
    """Pauses after a failed accept, where its base class would try again at once."""

    @cached_property
    def _warning(self) -> AcceptWarning:
        return AcceptWarning("an HTTP request")

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError as error:
            if error.errno in descriptors.EXHAUSTED:
                self._warning.give(error)
                time.sleep(PAUSE_SECONDS)
            raise


def accept_all(
    listener: socket.socket, whom: str, on_connection: Callable[[socket.socket], object]
) -> None:
    """Serve a non-blocking listener for as long as the running loop does."""
    loop, warning = asyncio.get_running_loop(), AcceptWarning(whom)

    def watch() -> None:
        if listener.fileno() >= 0:
            loop.add_reader(listener.fileno(), accept)

    def accept() -> None:
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # the connection still waits, and would wake us again at once
            if listener.fileno() >= 0:
                loop.remove_reader(listener.fileno())
                loop.call_later(PAUSE_SECONDS, watch)
                warning.give(error)
            return
        forks.close_in_children(connection.fileno())
        on_connection(connection)

    watch()
