"""A peer's connection: its messages go to the machine, and its channels are negotiated on it."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Any

from kvxfer.control.connection import Connection, Handler
from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.channels import Channels
from kvxfer.endpoint.driver import Driver
from kvxfer.endpoint.meter import Meter
from kvxfer.errors import SetupError, TransferError
from kvxfer.native import _core
from kvxfer.protocol import actions
from kvxfer.protocol.messages import Hello, Lost, Message, Step
from kvxfer.protocol.peer import Peer, Profile
from kvxfer.protocol.state import PeerState
from kvxfer.transport.base import Channel, Unusable
from kvxfer.transport.negotiation import Negotiation, Transports
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))

_SETUP_SECONDS = 120
_UNCHECKED = (
    "%s runs an older kvxfer, so the contents of weights, adapters and media are unchecked: "
    "only their names are compared"
)


@dataclass
class EndpointContext:
    """What the connections of one endpoint share. It passes each action to the one concerned."""

    profile: Profile
    reactor: Reactor
    driver: Driver[Any]
    transports: Transports
    channels: Channels
    meter: Meter
    connections: dict[PeerState, "PeerConnection"] = field(default_factory=dict)
    """An ended one stays until its last channel has closed."""

    def __post_init__(self) -> None:
        self.driver.handlers |= {
            actions.Send: self._send,
            actions.Disconnect: self._disconnect,
            actions.BuildChannel: lambda action: self.connections[action.peer].build(action.number),
            actions.CloseChannel: lambda action: self.connections[action.peer].close(action),
        }

    def _send(self, action: actions.Send) -> None:
        if found := self.connections.get(action.peer):
            found.connection.send(action.message)

    def _disconnect(self, action: actions.Disconnect) -> None:
        if found := self.connections.get(action.peer):
            found.connection.close(action.error)


class PeerConnection(Handler):
    """Used under the lock."""

    def __init__(self, context: EndpointContext, connection: Connection, peer: Peer) -> None:
        self.connection, self.peer = connection, peer
        self.numbers: dict[int, int] = {}
        """Of the channels that are built or closing, by their native ids."""
        self._context, self._driver = context, context.driver
        self._counted = False
        self._negotiations: dict[int, Negotiation] = {}
        """Of the channels that are being built, or kept up."""
        self._upkeeps: dict[int, asyncio.Task[None]] = {}
        self._building: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def held_up(self, why: str) -> None:
        self.peer.setback = f" ({why})"

    def greeted(self, hello: Hello) -> None:
        self._driver.machine.greet(self.peer, hello)

    def opened(self, link: _core.Link) -> None:
        context, peer = self._context, self.peer
        context.connections[peer], peer.setback = self, ""
        if peer.layout:
            self._counted = True
            context.meter.peers.inc()
            if context.profile.by_content and not peer.layout.by_content:
                self._log(logging.WARNING, _UNCHECKED, peer.address)
        else:
            context.meter.metrics.refused.labels("mismatch").inc()
            self._log(logging.WARNING, "refused %s: %s", peer.address, peer.refusal)
        with self._driver as machine:
            machine.handshake.attach(peer.native, link)
            machine.connected(peer)

    def received(self, message: Message) -> None:
        if isinstance(message, Step | Lost):
            if negotiation := self._negotiations.get(message.channel):
                try:
                    negotiation.deliver(message)
                except asyncio.QueueFull:
                    raise ValueError("the step is one too many") from None
            return
        self._driver.give(self._driver.machine.received, self.peer, message)

    def lost(self, error: TransferError) -> None:
        for negotiation in self._negotiations.values():
            if negotiation.verdict and error.reason in ("transport", negotiation.verdict.reason):
                self.connection.error = error = negotiation.verdict
        if self._counted:
            self._context.meter.peers.dec()
            level = logging.DEBUG if error.reason == "closed" else logging.WARNING
            self._log(level, "the connection to %s ended: %s", self.peer.address, error)
        for task in (*self._building, *self._upkeeps.values()):
            task.cancel()
        with self._driver as machine:
            machine.disconnected(self.peer, error)
        self._forget()

    def number_of(self, channel_id: int) -> int | None:
        """Return the number of a channel of this connection, even one that is being built."""
        for number, negotiation in self._negotiations.items():
            if channel_id in negotiation.channel_ids:
                return number
        return self.numbers.get(channel_id)

    def path_broke(self, number: int, path: int, why: str) -> None:
        if number in self._upkeeps:
            self._negotiations[number].deliver(Lost(number, path, why))
        else:
            with self._driver:
                self.peer.close_channel(number, why)

    def build(self, number: int) -> None:
        context, peer = self._context, self.peer
        assert peer.layout is not None
        self._negotiations[number] = Negotiation(
            number,
            context.transports,
            layout=peer.layout,
            sending=context.profile.sending,
            checksum=peer.checksum,
            dialed_host=self.connection.dialed_host,
            send=self._send_step,
        )

        def start() -> None:
            if self.connection.is_open:
                self._spawn(self._building, self._build(number, self._building | self._closing))

        context.reactor.soon(start)  # as this may be the caller's thread

    def close(self, action: actions.CloseChannel) -> None:
        """On the control thread."""
        if action.in_use:
            transport, address = action.channel.transport, self.peer.address
            self._log(logging.WARNING, "lost the %s path to %s: %s", transport, address, action.why)
        self.numbers = {id: n for id, n in self.numbers.items() if n != action.channel.number}
        self._negotiations.pop(action.channel.number, None)
        if upkeep := self._upkeeps.pop(action.channel.number, None):
            upkeep.cancel()
        self._spawn(self._closing, self._close(action, upkeep))

    async def _close(self, action: actions.CloseChannel, upkeep: asyncio.Task[None] | None) -> None:
        if upkeep:
            await asyncio.wait([upkeep])
        await self._context.channels.close(action)

    async def _keep_up(self, channel: Channel, negotiation: Negotiation) -> None:
        def tell(level: int, text: str) -> None:
            self._log(level, "%s with %s %s", channel.transport, self.peer.address, text)

        assert channel.upkeep
        try:
            await channel.upkeep.run(negotiation.line(tell))
        except* Exception as errors:
            error = errors.exceptions[0]
            with self._driver:
                why = str(error) if isinstance(error, Unusable | SetupError) else repr(error)
                self.peer.close_channel(negotiation.number, why)

    async def _build(self, number: int, earlier: set[asyncio.Task[None]]) -> None:
        outcome: Channel | TransferError
        try:
            async with asyncio.timeout(_SETUP_SECONDS):
                if earlier:
                    await asyncio.wait(earlier)
                outcome = await self._negotiations[number].run()
        except TransferError as error:
            outcome = error
        except Exception as error:
            why = error if isinstance(error, Unusable) else repr(error)
            outcome = TransferError("link_lost", f"setting up a transport failed: {why}")
        with self._driver as machine:
            negotiation = self._negotiations.pop(number)
            if isinstance(outcome, TransferError):
                machine.channel_not_built(self.peer, number, outcome)
                return
            self.numbers[outcome.id] = number
            if outcome.mends:
                self._negotiations[number] = negotiation
                self._upkeeps[number] = self._context.reactor.spawn(
                    self._keep_up(outcome, negotiation)
                )
            if outcome.control_socket:
                self.connection.add_unix_socket(outcome.control_socket)
            machine.channel_built(self.peer, self._context.channels.add(self.peer, number, outcome))

    def _spawn(self, tasks: set[asyncio.Task[None]], work: Any) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            with self._context.reactor:
                tasks.discard(task)
                self._forget()

        tasks.add(task := self._context.reactor.spawn(work))
        task.add_done_callback(ended)

    def _forget(self) -> None:
        if self.connection.error and not (self._building or self._closing):
            self._context.connections.pop(self.peer, None)

    def _send_step(self, step: Step | Lost) -> None:
        with self._context.reactor:
            self.connection.send(step)

    def _log(self, level: int, text: str, *args: object) -> None:
        log.log(level, text, *args, extra={"peer": self.peer.address})
