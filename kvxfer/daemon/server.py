"""The daemon's side: its socket, and what all attached programs share."""

import logging
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from kvxfer.api.receiver import Receiver
from kvxfer.api.sender import Sender
from kvxfer.attached import unix
from kvxfer.attached.pool import SharedPool
from kvxfer.control.remote import Call, serve
from kvxfer.daemon.geometry import pool_spec
from kvxfer.daemon.node import Node
from kvxfer.daemon.session import Session
from kvxfer.daemon.settings import DECODE_BLOCKS, DecodeSettings
from kvxfer.errors import SetupError, TransferError
from kvxfer.protocol.wire import Message
from kvxfer.util.forks import close_in_children
from kvxfer.util.limits import MAX_PEERS, MAX_TRANSFERS

log = logging.getLogger(__name__)
SLOTS_AT_ONCE = 256
_TICK_SECONDS = 0.25


def serve_programs(node: Node) -> None:
    settings = node.settings
    assert settings.socket is not None
    path = Path(f"{settings.socket}.{node.rank.number}" if node.rank.size > 1 else settings.socket)
    # The socket comes first: a second daemon fails before it takes any memory, and a program that
    # is early waits for its answer.
    with unix.listen(path) as listener:
        node.allocate(pool_spec(node), DECODE_BLOCKS)
        end: Sender | Receiver
        if isinstance(settings, DecodeSettings):
            end = node.open_receiver(settings.listen)
        else:
            end = node.open_sender(settings.listen)
        server = Server(node, end, listener)
        log.info(
            "%sserving programs at %s, with %d blocks (%.2f GiB) on %s",
            f"listening on {end.address}, " if end.address else "",
            *(path, node.cache.num_blocks, node.cache.nbytes / 2**30, node.device),
        )
        try:
            while not node.stop.wait(_TICK_SECONDS):
                node.collect()
                if not end.healthy:
                    raise SetupError("a background thread has failed: see the log above")
            if not server.drain(settings.drain_timeout):
                log.warning("transfers were still in flight after %g s", settings.drain_timeout)
        finally:
            server.close()
            node.collect()


class Server:
    """Works on the end's own control thread, so that no message changes threads on its way."""

    def __init__(self, node: Node, end: Sender | Receiver, listener: socket.socket) -> None:
        self.node, self.end, self.reactor = node, end, end._reactor
        self.sessions: set[Session] = set()
        self.free_slots = [
            range(first, first + SLOTS_AT_ONCE)
            for first in reversed(range(0, MAX_TRANSFERS, SLOTS_AT_ONCE))
        ]
        self._listener = listener
        self._pool = SharedPool(node.cache.memory)
        gauge = Gauge("kvxfer_attached_programs", "Programs attached.", registry=node.registry)
        gauge.set_function(lambda: len(self._programs()))
        node.more_status = lambda: {"programs": self._programs()}
        serve(end, self._on_call)
        self.reactor.soon(self._listen)

    def welcome(self, stack: ExitStack) -> tuple[Message, list[int]]:
        """Return what a program needs to map the pool, with descriptors that `stack` closes."""
        descriptors = self._pool.descriptors()
        for fd in descriptors:
            stack.callback(os.close, fd)
        if board := self.end._home.local.board:
            descriptors = [*descriptors, board.slots.fd, board.bells.fd]
        about = {"role": self.node.role, "address": self.end.address}
        return about | {"pool": self._pool.description}, descriptors

    def drain(self, timeout: float) -> bool:
        self.end.drain(0)  # first, so that no program hears of it while transfers still start
        with self.reactor:
            for session in self.sessions:
                session.drain()
        return self.end.drain(timeout)

    def close(self) -> None:
        self.end.close()  # which ends every transfer, and the control thread
        with self.reactor:
            for session in list(self.sessions):
                session.close(TransferError("closed", "the daemon has stopped"))

    def _programs(self) -> list[dict[str, Any]]:
        with self.reactor:
            programs = [session.describe() for session in self.sessions if session.attached]
        return sorted(programs, key=lambda program: program["pid"])

    def _listen(self) -> None:
        self.reactor.loop.add_reader(self._listener.fileno(), self.reactor.guarded, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # out of descriptors, most likely: do not spin
            log.warning("cannot accept a program: %s", error.strerror)
            self.reactor.loop.remove_reader(self._listener.fileno())
            self.reactor.loop.call_later(1, self.reactor.guarded, self._listen)
            return
        pid, uid = unix.peer_ids(connection)
        if uid != os.geteuid() or len(self.sessions) >= MAX_PEERS:
            why = "it is another user's" if uid != os.geteuid() else "too many are connected"
            log.warning("refused process %d, as %s", pid, why)
            connection.close()
            return
        close_in_children(connection.fileno())
        self.sessions.add(Session(self, connection, pid))

    def _on_call(self, call: Call) -> None:
        if call.body == {"op": "status"}:
            call.reply({"result": self.node.status()})
        elif call.body is not None:
            why = "this daemon was started with --socket, and runs no workload"
            call.reply({"error": "rejected", "message": why})
