"""A peer that is not kvxfer: it speaks the protocol of docs/protocol.md by hand, over tcp."""

import os
import socket
import struct
import time
from pathlib import Path

import msgpack
import numpy as np
import zmq

from kvxfer.cache.memory import dense_placement
from tests.harness.endpoints import PATIENCE

FRAME = struct.Struct("<QIIIIQ")  # ticket, first layer, layers, first segment, segments, bytes


def table(blocks):
    return {"": np.asarray(blocks, "<i4").tobytes()}


def recording(dialer):
    """What two ends of version 1 said to each other, as (who, type, bytes). Never record again."""
    lines = (Path(__file__).with_name("version1") / f"{dialer}_dials.txt").read_text().splitlines()
    return [(who, kind, bytes.fromhex(data)) for who, kind, data in map(str.split, lines)]


class Script:
    """Dials a listening end."""

    def __init__(self, address, secure=None):
        self.link, self.sent, self.stream = os.urandom(16), 0, None
        self._host = address.rpartition(":")[0]
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        self.socket.set(zmq.RECONNECT_IVL, -1)
        if secure:
            secure(self.socket)
        self.socket.connect(f"tcp://{address}")

    def say(self, type, **fields):
        self.sent += 1
        self.socket.send(msgpack.packb({"type": type, "link": self.link, "n": self.sent} | fields))

    def hear(self, *types):
        """Return the next message but for heartbeats; or the next of these types."""
        deadline = time.monotonic() + PATIENCE
        while self.socket.poll(max(deadline - time.monotonic(), 0) * 1000):
            message = msgpack.unpackb(self.socket.recv())
            if message["type"] in types or (not types and message["type"] != "ping"):
                return message
            assert message["type"] != "bye", message
        raise AssertionError(f"no message of {types} came")

    def hello(self, spec, num_blocks=32, **changes):
        pool = dense_placement(spec, num_blocks, False).to_dict()
        hello = {"type": "hello", "link": self.link, "version": 1, "role": "sender", "pool": pool}
        self.socket.send(msgpack.packb(hello | changes))
        return self.hear()

    def open_channel(self):
        """As a sender: set up one TCP stream."""

        def swap(round, **data):
            self.say("step", channel=1, round=round, data=data)
            return self.hear("step")["data"]

        self.say("open", channel=1)
        swap(0, usable=["tcp"], missing={})
        swap(1, streams=1, default=1)
        self.join(swap(1))
        swap(1)
        swap(1)
        return self

    def join(self, invitation):
        ((token, answer),) = invitation["tokens"]
        self.stream = socket.create_connection((self._host, invitation["port"]), PATIENCE)
        self.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream.sendall(token)
        assert self.read(16) == answer

    def read(self, count):
        data = b""
        while len(data) < count and (more := self.stream.recv(count - len(data))):
            data += more
        return data

    def offer(self, id, tokens, ticket=1, **changes):
        fields = {"channel": 1, "seconds": 60.0, "shares": [0], "confirms": True}
        self.say("offer", **{"id": id, "ticket": ticket, "tokens": tokens} | fields | changes)

    def close(self):
        if self.stream:
            self.stream.close()
        self._context.destroy(linger=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
