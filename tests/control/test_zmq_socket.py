"""A listener's message is two frames, and a signal's exception may come at any point."""

import pytest
import zmq

from kvxfer.control.reactor import Reactor
from kvxfer.control.zmq_socket import ZmqSocket
from tests.harness.endpoints import PATIENCE


@pytest.mark.parametrize("frames", [0, 1, 2])
def test_an_interrupted_message_leaves_whole_or_not_at_all(frames, monkeypatch):
    reactor = Reactor(print)
    router = ZmqSocket(reactor, zmq.ROUTER, lambda: None)
    router.socket.bind("inproc://listener")
    peers, names = [reactor.context.socket(zmq.DEALER) for _ in "ab"], []
    for peer in peers:
        peer.set(zmq.RCVTIMEO, PATIENCE * 1000)
        peer.connect("inproc://listener")
        peer.send(b"hello")
        names.append(router.socket.recv_multipart()[0])
    send, sent = zmq.Socket.send, []

    def interrupted(socket, *args):
        if frames:
            sent.append(send(socket, *args))
        if len(sent) == frames:
            monkeypatch.undo()
            raise KeyboardInterrupt

    try:
        monkeypatch.setattr(zmq.Socket, "send", interrupted)
        with pytest.raises(KeyboardInterrupt):
            router.send(b"first", names[0])
        for name in reversed(names):
            assert router.send(b"next", name)
        if frames:
            assert peers[0].recv_multipart() == [b"first"]
        assert [peer.recv_multipart() for peer in peers] == [[b"next"], [b"next"]]
    finally:
        reactor.stop(router.close)
        reactor.join()
