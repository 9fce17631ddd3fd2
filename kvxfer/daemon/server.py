"""The daemon's side: its socket, and what all attached programs share."""

import logging
import os
import socket
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from kvxfer.api.view import endpoint_of
from kvxfer.attached import unix
from kvxfer.attached.pool import SharedPool
from kvxfer.control.acceptor import accept_all
from kvxfer.control.local_connection import peer_ids
from kvxfer.control.remote import Status
from kvxfer.control.rpc import RpcServer
from kvxfer.daemon.geometry import pool_spec
from kvxfer.daemon.node import Node
from kvxfer.daemon.polling import Polling
from kvxfer.daemon.session import Service, Session
from kvxfer.daemon.settings import DECODE_BLOCKS, DecodeSettings
from kvxfer.endpoint.receiving import ReceivingEndpoint
from kvxfer.endpoint.sending import SendingEndpoint
from kvxfer.errors import SetupError, TransferError
from kvxfer.util.limits import MAX_PEERS

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25


def serve_programs(node: Node) -> None:
    settings = node.settings
    assert settings.socket is not None
    path = Path(f"{settings.socket}.{node.rank.number}" if node.rank.size > 1 else settings.socket)
    # The socket comes first: a second daemon fails before it takes any memory, and a program that
    # is early waits for its answer.
    with unix.listen(path) as listener:
        node.allocate(pool_spec(node), DECODE_BLOCKS)
        endpoint: SendingEndpoint | ReceivingEndpoint
        if isinstance(settings, DecodeSettings):
            endpoint = endpoint_of(node.open_receiver(settings.listen))
        else:
            endpoint = endpoint_of(node.open_sender(settings.listen))
        server = Server(node, endpoint, listener)
        log.info(
            "%sserving programs at %s, with %d blocks (%.2f GiB) on %s",
            f"listening on {endpoint.address}, " if endpoint.address else "",
            *(path, node.cache.num_blocks, node.cache.nbytes / 2**30, node.device),
        )
        try:
            while not node.stop.wait(_TICK_SECONDS):
                node.collect()
                if endpoint.failed:
                    raise SetupError("a background thread has failed: see the log above")
            if not server.drain(settings.drain_timeout):
                log.warning("transfers were still in flight after %g s", settings.drain_timeout)
        finally:
            server.close()
            node.collect()


class Server:
    """Works on the endpoint's control thread, so that no message changes threads on its way."""

    def __init__(
        self, node: Node, endpoint: SendingEndpoint | ReceivingEndpoint, listener: socket.socket
    ) -> None:
        self._endpoint, self._reactor = endpoint, endpoint.reactor
        pool = SharedPool(node.cache.memory)
        self._service = Service(node, endpoint, pool, Polling(self._reactor))
        self._sessions = self._service.sessions
        gauge = Gauge("kvxfer_attached_programs", "Programs attached.", registry=node.registry)
        gauge.set_function(lambda: len(self._programs()))
        node.more_status = lambda: {"programs": self._programs()}
        calls = RpcServer(refusal="this daemon was started with --socket, and runs no workload")
        calls.on(Status, lambda call: call.reply(node.status()))
        endpoint.serve(calls)
        admit = partial(self._reactor.guarded, self._admit)
        self._reactor.soon(accept_all, listener, "a program", admit)

    def drain(self, timeout: float) -> bool:
        self._endpoint.drain(0)  # first, so that no program hears of it while transfers still start
        with self._reactor:
            for session in self._sessions:
                session.drain()
        return self._endpoint.drain(timeout)

    def close(self) -> None:
        self._endpoint.close()  # which ends every transfer, and the control thread
        with self._reactor:
            for session in list(self._sessions):
                session.close(TransferError("closed", "the daemon has stopped"))

    def _programs(self) -> list[dict[str, Any]]:
        with self._reactor:
            programs = [session.describe() for session in self._sessions if session.attached]
        return sorted(programs, key=lambda program: program["pid"])

    def _admit(self, connection: socket.socket) -> None:
        pid, uid = peer_ids(connection)
        if uid != os.geteuid() or len(self._sessions) >= MAX_PEERS:
            why = "it is another user's" if uid != os.geteuid() else "too many are connected"
            log.warning("refused process %d, as %s", pid, why)
            connection.close()
            return
        self._sessions.add(Session(self._service, connection, pid))
