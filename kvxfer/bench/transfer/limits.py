"""The host's own limits: one plain copy, and raw TCP streams."""

import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kvxfer import SetupError
from kvxfer.bench.transfer.side import Side, timed
from kvxfer.control.address import family_of

_PATIENCE = 30


class Limits(Side):
    def copy(self, nbytes: int, times: int) -> list[float]:
        """Time one thread's memcpy, or one copy within the GPU."""
        if self.device == "cpu":
            source, destination = np.ones(nbytes, np.uint8), np.full(nbytes, 2, np.uint8)
            return [timed(np.copyto, destination, source) for _ in range(times)]
        import torch

        first, second = torch.ones(2, nbytes, dtype=torch.uint8, device=self.device)

        def copy() -> None:
            second.copy_(first)
            torch.cuda.synchronize()

        return [timed(copy) for _ in range(times)]

    def listen(self) -> int:
        self._server = socket.create_server((self.place.bind, 0), family=family_of(self.place.bind))
        self._server.settimeout(_PATIENCE)
        return int(self._server.getsockname()[1])

    def stream(self, port: int, streams: int, nbytes: int, times: int) -> list[float]:
        """Time host memory through sockets, up to an acknowledgement. Both sides call this."""
        sending, address = self.place.sending, (self.place.host, port)
        sockets = [
            socket.create_connection(address, _PATIENCE) if sending else self._server.accept()[0]
            for _ in range(streams)
        ]
        shares = np.ones((streams, nbytes // streams), np.uint8)

        def move(connection: socket.socket, share: Any) -> None:
            if sending:
                connection.sendall(share)
                whole = bool(connection.recv(1))
            else:
                whole = connection.recv_into(share, 0, socket.MSG_WAITALL) == share.size
                connection.sendall(b".")
            if not whole:
                raise SetupError("a raw TCP stream ended early")

        for connection in sockets:
            connection.settimeout(None)  # so that one call moves a whole share
        with ThreadPoolExecutor(streams) as pool:
            spent = [timed(lambda: list(pool.map(move, sockets, shares))) for _ in range(times)]
        for connection in sockets:
            connection.close()
        return spent
