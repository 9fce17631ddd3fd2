"""A loopback proxy in front of a listening end, which can break, hold, alter and read streams."""

import socket
import threading
from contextlib import suppress

HOST = "127.0.0.2"  # the end's own two ports, on another loopback address


def data_port(end):
    return end.end._endpoint._context.transports.usable["tcp"]._listener.getsockname()[1]


class Relay:
    """One port. `on_bytes(data)` sees what the dialer sends, and returns what is to go on."""

    def __init__(self, port):
        self.port, self.seen, self.on_bytes = port, bytearray(), bytes
        self.flowing = threading.Event()
        self.flowing.set()
        self.connections = []
        self._listener = socket.create_server((HOST, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self, count=None):
        """Break the newest `count` connections, or all."""
        for ends in self.connections[-count if count else 0 :]:
            _shut(*ends)

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.drop()
        self.flowing.set()

    def _accept(self):
        with suppress(OSError):
            for _ in range(1000):
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.port))
                for each in near, far:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections.append((near, far))
                threading.Thread(target=self._serve, args=(near, far), daemon=True).start()

    def _serve(self, near, far):
        back = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
        with near, far:  # closed once neither pump can use a descriptor that is reused
            back.start()
            self._pump(near, far, True)
            back.join()

    def _pump(self, source, sink, forward):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                data = self.on_bytes(data) if forward else data
                self.flowing.wait()
                sink.sendall(data)
        _shut(source, sink)


class Proxy:
    def __init__(self, remote):
        port = int(remote.address.rpartition(":")[2])
        self.address = f"{HOST}:{port}"
        self.control, self.data = Relay(port), Relay(remote.run(data_port))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.control.close()
        self.data.close()


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
