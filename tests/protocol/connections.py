"""A model of a connection, under the real `Peer`. Messages are encoded, and arrive in order.

As in a real link, those that the handshake does not take wait for Python, and hold up the rest.
"""

from collections import deque
from functools import partial

from kvxfer.errors import TransferError
from kvxfer.protocol import codec
from kvxfer.protocol.messages import Hello, Renew, Step
from tests.protocol.channels import Channel


class Connection:
    def __init__(self, node, address, dialed=True):
        self.node, self.peer = node, node.machine.new_peer(address, dialed=dialed)
        self.key = self.peer.native.key
        self.far = None
        self.ended = self.severed = False
        self.channels = {}
        """By number, with those that are not built yet, or are closed."""
        self._backlog = []
        self._inbox, self._mail, self._chores = deque(), deque(), deque()
        self._waiting = False
        node.connections[self.peer] = self

    # The machine's actions.

    def send(self, message):
        if not self.peer.layout:
            self._backlog.append(message)
        else:
            self.put(codec.encode(message))

    def build(self, number):
        """The receiver learns what the network allows, and its one step tells the sender."""
        self.channels[number] = ours = Channel(self, number)
        if not self.node.sending:
            ours.join(self.far.channels[number], self.node.world.transport())
            self._chores += partial(self.send, Step(number, 0)), partial(self._built, ours)

    def close_channel(self, action):
        def closed():
            with self.node.driver() as machine:
                machine.channel_closed(action)

        self._chores += self.channels[action.channel.number].stop, closed

    def close(self, error):
        self.sever(survivors=1000)
        self._inbox.clear()
        self._mail.clear()
        self._lose(error)

    # What happens to it.

    def dial(self, timeout):
        self.peer.needed_until = self.node.clock() + timeout
        self._chores.append(self._connect)
        return self

    def sever(self, survivors):
        """The connection drops. Each side reads `survivors` more messages, and then hears of it."""
        for side in (self, self.far) if self.far and not self.severed else ():
            side.severed = True
            while len(side._inbox) > max(survivors, not (side.peer.layout or side._mail)):
                side._inbox.pop()
            side._inbox.append(None)

    def channel_broke(self, number):
        with self.node.driver():
            self.peer.close_channel(number, "the data path broke")

    def steps(self):
        for queue in self._mail, self._chores:
            if queue:
                yield lambda queue=queue: queue.popleft()()

    def native_steps(self):
        if self._inbox and not (self._waiting or self.ended):
            yield self._read

    def put(self, data):
        if not (self.ended or self.severed):
            self.far._inbox.append(data)

    def _read(self):
        if (data := self._inbox.popleft()) is None:
            self._mail.append(partial(self._lose, TransferError("peer_lost", "it dropped")))
        elif not self.node.handshake.give("receive", self.peer.native, data):
            message = codec.decode(data)
            self._waiting = not isinstance(message, Renew)
            self._mail.append(partial(self._receive, message))

    def _connect(self):
        if not self.ended:
            listener = self.node.world.nodes[self.peer.address]
            self.far = far = Connection(listener, self.node.address, dialed=False)
            far.far = self
            far.put(codec.encode(far.node.hello))
            far._receive(codec.decode(codec.encode(self.node.hello)))

    def _lose(self, error):
        if self.ended:
            return
        self.ended = True
        for channel in self.channels.values():
            if not channel.native:
                channel.stop()
        with self.node.driver() as machine:
            machine.disconnected(self.peer, error)

    def _receive(self, message):
        with self.node.driver() as machine:
            if isinstance(message, Hello):
                machine.greet(self.peer, message)
                for each in self._backlog:
                    self.send(each)
                machine.connected(self.peer)
            elif isinstance(message, Step):
                self._chores.append(partial(self._built, self.channels[message.channel]))
            else:
                machine.received(self.peer, message)
        self._waiting &= isinstance(message, Renew)

    def _built(self, channel):
        if self.ended:
            return
        with self.node.driver() as machine:
            if channel.transport:
                machine.channel_built(self.peer, channel.open())
            else:
                error = TransferError("transport", "no transport works")
                machine.channel_not_built(self.peer, channel.number, error)
