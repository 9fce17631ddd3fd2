"""Anywhere: several TCP streams, with vectored I/O straight between host pools."""

import asyncio
import hmac
import secrets
import socket
import time
from functools import partial

from kvxfer.control.acceptor import accept_all
from kvxfer.control.address import family_of, format_address
from kvxfer.control.redial import REDIAL_SECONDS, connect, retry_pause
from kvxfer.errors import SetupError
from kvxfer.native import _core
from kvxfer.protocol.choice import Code
from kvxfer.settings import MAX_TCP_STREAMS
from kvxfer.transport.base import Builder, Channel, Exchange, Resources, Transport, Unusable
from kvxfer.transport.tuning import TCP_STREAMS, waking_bytes
from kvxfer.util import checks, descriptors, forks

_TOKEN_BYTES = 16
_PATIENCE_SECONDS = 10
_LAST_CHANCE_SECONDS = 0.25
_MAX_STRANGERS = 1024


class Tcp(Transport):
    """Streams go the way that the connection was dialed, so one side alone needs open ports."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._invited: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._strangers: set[asyncio.Task[None]] = set()
        self._listener: socket.socket | None = None
        self._accepting = False
        if (host := resources.listen_host) is not None:
            address = socket.getaddrinfo(host, resources.network.data_port)[0][4]
            try:
                self._listener = socket.create_server(
                    address, family=family_of(host), backlog=1024, dualstack_ipv6=host == "::"
                )
            except OSError as error:
                where = format_address(host, resources.network.data_port)
                raise SetupError(f"cannot listen on the data port {where}: {error}") from None
            self._listener.setblocking(False)
            forks.close_in_children(self._listener.fileno())

    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        network = self.resources.network
        ours = {"streams": network.tcp_streams, "default": TCP_STREAMS}
        theirs = await exchange(ours)
        chosen = [side["streams"] for side in (ours, theirs) if side["streams"]]
        count = checks.integer(
            "streams", min(chosen or (TCP_STREAMS, theirs["default"])), 1, MAX_TCP_STREAMS
        )
        get_streams = self._dial if builder.dialed_host else self._accept
        streams = await get_streams(exchange, builder, count)
        limit_ms = min(int(network.peer_timeout * 1000), 2**31 - 1)
        for stream in streams:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit_ms)
        waking = waking_bytes(builder.layout)
        pipes = (_core.socket_pipe(each.fileno(), builder.sending, waking) for each in streams)
        return await builder.build_stream(f"{count} stream{'s' * (count > 1)}", pipes)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    async def _dial(self, exchange: Exchange, builder: Builder, count: int) -> list[socket.socket]:
        theirs = await exchange({})
        port, streams = checks.integer("port", theirs["port"], 1, 65535), []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for index in range(count):
            token, answer = theirs["tokens"][index]
            stream = await _dial_stream(str(builder.dialed_host), port, token, answer, deadline)
            streams.append(builder.undo.enter_context(stream))
        await exchange({})
        return streams

    async def _accept(
        self, exchange: Exchange, builder: Builder, count: int
    ) -> list[socket.socket]:
        loop = asyncio.get_running_loop()
        assert self._listener is not None
        if not self._accepting:
            self._accepting = True
            accept_all(self._listener, "a TCP stream", self._on_connection)
        descriptors.check(count)
        tokens = [[secrets.token_bytes(_TOKEN_BYTES) for _ in "ab"] for _ in range(count)]

        def welcome(answer: bytes, arrival: asyncio.Future[socket.socket]) -> None:
            if not arrival.cancelled():
                builder.undo.enter_context(arrival.result()).send(answer)

        arrivals = [loop.create_future() for _ in tokens]
        try:
            for (token, answer), arrival in zip(tokens, arrivals, strict=True):
                arrival.add_done_callback(partial(welcome, answer))
                self._invited[token] = arrival
            await exchange({"port": self._listener.getsockname()[1], "tokens": tokens})
            await exchange({})
            return [arrival.result() for arrival in arrivals]
        finally:
            for token, _ in tokens:
                self._invited.pop(token, None)

    def _on_connection(self, stream: socket.socket) -> None:
        if len(self._strangers) >= _MAX_STRANGERS:
            next(iter(self._strangers)).cancel()
        task = asyncio.ensure_future(self._identify(stream))
        self._strangers.add(task)
        task.add_done_callback(self._strangers.discard)

    async def _identify(self, stream: socket.socket) -> None:
        """Hand a connection to the channel whose one-time token it shows, or close it."""
        arrival = None
        try:
            stream.setblocking(False)
            async with asyncio.timeout(_PATIENCE_SECONDS):
                arrival = self._invited.pop(await _read_token(stream), None)
        except OSError:
            pass
        finally:
            if arrival is None:
                stream.close()
            else:
                arrival.set_result(stream)


async def _dial_stream(
    ip: str, port: int, token: bytes, answer: bytes, deadline: float
) -> socket.socket:
    """Try until the deadline. A silent attempt stays, as it may be the one that spent the token."""
    began, why = time.monotonic(), "it is silent"
    attempts: set[asyncio.Task[socket.socket]] = set()
    try:
        while True:
            attempts.add(asyncio.ensure_future(_present(ip, port, token, answer)))
            ended, _ = await asyncio.wait(
                attempts, timeout=REDIAL_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for attempt in ended:
                attempts.remove(attempt)
                try:
                    return attempt.result()
                except OSError as error:
                    if error.errno in descriptors.EXHAUSTED:
                        raise
                    why = error.strerror or str(error)
                    if attempts:  # the silent one may have spent the token, so get another soon
                        deadline = min(deadline, time.monotonic() + _LAST_CHANCE_SECONDS)
            if time.monotonic() > deadline and not any(each.done() for each in attempts):
                where = format_address(ip, port)
                raise Unusable(f"cannot reach the data port {where}: {why}", Code.UNREACHABLE)
            if ended:
                await asyncio.sleep(retry_pause(time.monotonic() - began))
    finally:
        for attempt in attempts:
            if not (attempt.cancel() or attempt.cancelled() or attempt.exception()):
                attempt.result().close()


async def _present(ip: str, port: int, token: bytes, answer: bytes) -> socket.socket:
    stream = await connect(ip, port)
    try:
        stream.send(token, socket.MSG_NOSIGNAL)
        if len(heard := await _read_token(stream)) < _TOKEN_BYTES:
            raise ConnectionError("it hangs up without a word")
        if not hmac.compare_digest(heard, answer):
            raise Unusable("something else answered on the data port")
    except BaseException:
        stream.close()
        raise
    return stream


async def _read_token(stream: socket.socket) -> bytes:
    token = b""
    while len(token) < _TOKEN_BYTES:
        more = await asyncio.get_running_loop().sock_recv(stream, _TOKEN_BYTES - len(token))
        if not more:
            break
        token += more
    return token
