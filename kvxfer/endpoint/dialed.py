"""The connections that an endpoint has dialed, by address."""

import time
from collections.abc import Sequence
from copy import copy

from kvxfer.control.manager import ConnectionManager
from kvxfer.endpoint.peer_connection import EndpointContext, PeerConnection
from kvxfer.errors import TransferError
from kvxfer.protocol.peer import Peer
from kvxfer.util.limits import MAX_PEERS


class Dialed:
    """Used under the endpoint's lock."""

    def __init__(self, context: EndpointContext, manager: ConnectionManager) -> None:
        self._context, self._manager = context, manager
        self.latest: dict[str, PeerConnection] = {}
        """Its connections may have ended."""
        self._bypassed: list[PeerConnection] = []

    def peers(
        self, addresses: Sequence[str], timeout: float, *, bypass: bool = False
    ) -> tuple[list[Peer], TransferError | None]:
        """Return the peers, or why there can be none: we are closed, or have too many.

        With `bypass`, a connection that has gone quiet is passed over for a new one. Its peer may
        have moved, and after an outage TCP waits for seconds before it tries again.
        """
        peers = []
        for address in addresses:
            found = self.latest.get(address)
            if found is None or found.connection.error or (bypass and self._is_stuck(found)):
                try:
                    found = self._dial(address, found)
                except TransferError as error:
                    return [], copy(error)
            if not found.peer.layout:
                found.peer.needed_until = max(found.peer.needed_until, time.monotonic() + timeout)
            peers.append(found.peer)
        return peers, None

    def tick(self) -> None:
        """On the control thread: close the bypassed connections that no transfer needs any more."""
        for each in self._bypassed:
            if not each.peer.has_transfers:
                each.connection.close(TransferError("closed", "a new connection has replaced it"))
        self._bypassed = [each for each in self._bypassed if not each.connection.error]

    def _is_stuck(self, found: PeerConnection) -> bool:
        # A receiver renews its claims by address, and on a second connection they would be rivals.
        busy = not self._context.profile.sending and found.peer.has_transfers
        return found.connection.is_quiet and not busy

    def _dial(self, address: str, last: PeerConnection | None) -> PeerConnection:
        context, connection = self._context, self._manager.dial(address)
        if last and last.peer.layout:
            context.meter.metrics.reconnects.inc()
        if last and not last.connection.error:
            self._bypassed.append(last)
        if len(self.latest) > 2 * MAX_PEERS:
            self.latest = {a: each for a, each in self.latest.items() if not each.connection.error}
        peer = context.driver.machine.new_peer(address, dialed=True)
        connection.handler = self.latest[address] = new = PeerConnection(context, connection, peer)
        context.connections[peer] = new
        return new
