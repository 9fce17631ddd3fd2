"""A model of a Peer and its link. Messages are encoded for real, and arrive in order."""

from collections import deque
from functools import partial

from kvxfer.errors import TransferError
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol import wire
from tests.protocol.lanes import Channel


class Peer:
    def __init__(self, node, address):
        self.node, self.address = node, address
        self.layout, self.legs, self.far = None, {}, None
        self.ended = self.severed = False
        self.channels = []
        self._current = self._building = None
        self._backlog = []
        self._inbox, self._chores = deque(), deque()
        node.peers.append(self)

    # What kvxfer.life asks of a peer.

    def send(self, message):
        if not self.layout:
            self._backlog.append(message)
        elif not (self.ended or self.severed):
            self.far._inbox.append(partial(self.far._receive, wire.encode(message)))

    def channel(self, number=None):
        if number is not None:
            return next((c for c in self.channels if c.is_open and c.number == number), None)
        if not (self._current or self._building or self.ended):
            self._building = self._new_channel(len(self.channels) + 1)
            self.send({"type": "open", "channel": self._building.number})
        return self._current

    def cut(self, channel):
        self.hang_up(channel, cut=True)

    # What happens to it.

    def dial(self):
        self._chores.append(self._connect)
        return self

    def sever(self, survivors):
        """The connection drops. Each end reads `survivors` more messages, and then hears of it."""
        for end in (self, self.far) if self.far and not self.severed else ():
            end.severed = True
            while len(end._inbox) > max(survivors, not end.layout):
                end._inbox.pop()
            end._inbox.append(end._lose)

    def hang_up(self, channel, cut=False, tell=True):
        if not channel.is_open:
            channel.broken = True  # if it is still being built, it closes as soon as it is
            return
        channel.is_open = False
        if self._current is channel:
            self._current = None
        if tell:
            self.send({"type": "hangup", "channel": channel.number, "cut": cut, "message": ""})
        error = TransferError("link_lost", "the data path closed")
        self._chores.append(channel.stop)
        self._chores.append(partial(self.node.life.channel_closed, self, channel, error, cut))

    def steps(self):
        for queue in self._inbox, self._chores:
            if queue:
                yield lambda queue=queue: queue.popleft()()

    def _connect(self):
        self.far = far = Peer(self.node.world.nodes[self.address], self.node.address)
        far.far = self
        self._inbox.append(self._open)
        far._open()

    def _open(self):
        pools = self.node.placement, self.far.node.placement
        self.layout = LayoutMap(*(pools if self.node.sending else pools[::-1]))
        for message in self._backlog:
            self.send(message)
        self.node.life.peer_changed(self)

    def _lose(self):
        self.ended = True
        self.node.life.peer_lost(self, TransferError("peer_lost", "the link ended"))
        for channel in self.channels:
            self.hang_up(channel, cut=True, tell=False)

    def _receive(self, data):
        message = wire.decode(data)
        if message["type"] == "open":
            ours, theirs = self._new_channel(message["channel"]), self.far._building
            ours.far, theirs.far = theirs, ours
            step = {"type": "step", "channel": ours.number, "round": 0}
            self._chores.extend([partial(self.send, step), partial(self._built, ours)])
        elif message["type"] == "step":
            self._chores.append(partial(self._built, self._building))
        elif message["type"] == "hangup":
            self.hang_up(self.channels[message["channel"] - 1], message["cut"], tell=False)
        else:
            self.node.life.received(self, message)

    def _new_channel(self, number):
        world = self.node.world
        self.channels.append(Channel(self, number, world.kind, world.checksum))
        return self.channels[-1]

    def _built(self, channel):
        self._building, channel.is_open = None, True
        if channel.broken or self.ended:
            self.hang_up(channel)
        elif self.node.sending:
            self._current = channel
        self.node.life.peer_changed(self)
