"""The dialing side of a connection: it tries until the peer is there, and then never reconnects."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence

import zmq

from kvxfer.control.address import parse_address
from kvxfer.control.auth import Key
from kvxfer.control.connection import Connection
from kvxfer.control.dial_attempt import DialAttempt, Failure, wants_secret
from kvxfer.control.lookup import Lookup
from kvxfer.control.messenger import Messenger
from kvxfer.control.redial import REDIAL_SECONDS, retry_pause
from kvxfer.errors import TransferError
from kvxfer.protocol.messages import Hello
from kvxfer.util import descriptors
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_HEAD_START_SECONDS = 0.25  # of each address over the next


class Dialer:
    """Dials in rounds until its connection opens or is closed. Used on the control thread.

    A round tries every address that the name has by then. An address that is silent is tried anew
    in the next round, while one earlier attempt stays for `peer_timeout`, as it may only be slow.
    """

    def __init__(
        self,
        messenger: Messenger,
        connection: Connection,
        keys: Sequence[Key],
        peer_timeout: float,
        introduce: Callable[[Connection], Hello],
    ) -> None:
        self._messenger, self._reactor = messenger, messenger.reactor
        self._connection = connection
        self._keys = keys
        self._peer_timeout = peer_timeout
        self._introduce = introduce
        host, self._port = parse_address(connection.address)
        self._lookup = Lookup(host)
        self._tasks: set[asyncio.Task[None]] = set()
        self._slow: dict[str, asyncio.Task[None]] = {}  # by IP address
        self._refusal: TransferError | None = None
        """Ends the dialing, unless an attempt that is under way succeeds."""
        self._logged: set[str] = set()

    def start(self) -> None:
        if not self._connection.error:
            self._track(self._reactor.spawn(self._dial()))

    def close(self) -> None:
        self._stop()
        if self._connection.zmq:
            self._connection.zmq.close(linger=True)

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _stop(self) -> None:
        self._lookup.close()
        for task in self._tasks:
            task.cancel()

    async def _dial(self) -> None:
        began = time.monotonic()
        while True:
            addresses = await self._lookup.addresses()
            if self._lookup.failure:
                self._set_back(self._lookup.failure, logging.WARNING)
                if not addresses:
                    self._check_descriptors()
            if addresses:
                await self._round(addresses)
            if self._refusal and self._slow:
                await asyncio.wait(self._slow.values())
            if self._refusal and not self._connection.is_open:
                return self._reactor.guarded(self._connection.close, self._refusal)
            await asyncio.sleep(retry_pause(time.monotonic() - began))

    async def _round(self, addresses: list[str]) -> None:
        end, tries = time.monotonic() + REDIAL_SECONDS, {}
        head_start = min(_HEAD_START_SECONDS, REDIAL_SECONDS / 2 / len(addresses))
        for ip in addresses:
            tries[ip] = self._track(self._reactor.spawn(self._try(ip)))
            await asyncio.wait([tries[ip]], timeout=head_start)
        await asyncio.wait(tries.values(), timeout=max(end - time.monotonic(), head_start))
        self._slow = {ip: task for ip, task in self._slow.items() if not task.done()}
        for ip, task in tries.items():
            if not task.done():
                self._set_back(f"{ip} is silent")
                if self._slow.setdefault(ip, task) is not task:
                    task.cancel()

    async def _try(self, ip: str) -> None:
        keys: list[Key | None] = list(self._keys)  # afresh, as a secret's file may change
        address = self._connection.address
        try:
            async with asyncio.timeout(max(self._peer_timeout, REDIAL_SECONDS)):
                for key in keys or [None]:
                    if (failure := await self._attempt(ip, key)) is not Failure.WRONG_KEY:
                        break
                hung_up = failure is Failure.HUNG_UP
                if hung_up and await wants_secret(ip, self._port) is (not keys):
                    failure = Failure.WRONG_MECHANISM
        except TimeoutError:
            return
        except zmq.ZMQError as error:
            self._refusal = (
                TransferError("limit", f"cannot dial {address}: {descriptors.explain(error.errno)}")
                if error.errno in descriptors.EXHAUSTED
                else TransferError("peer_lost", f"cannot dial {address}: {error}")
            )
            return
        if failure in (Failure.WRONG_KEY, Failure.WRONG_MECHANISM):
            self._slow.pop(ip, None)  # this address has had its say
        if failure is Failure.WRONG_KEY:
            self._refusal = TransferError("auth", f"{address} does not accept our secret")
        elif failure is Failure.WRONG_MECHANISM:
            state = "has no secret, while we have one" if keys else "needs a secret"
            self._refusal = TransferError("auth", f"{address} {state}, or is not kvxfer")
        elif failure is Failure.HUNG_UP:
            self._set_back(f"{ip} hangs up without a word, as a proxy with no backend does")
        else:
            self._set_back(f"{ip} takes no connection")

    async def _attempt(self, ip: str, key: Key | None) -> Failure:
        """Return why it failed. If it succeeds, all our tasks are cancelled."""
        with self._reactor:
            # A slow peer admits several attempts, and must be able to tell them apart.
            hello = self._introduce(self._connection)
            hello.connection = os.urandom(16)
            attempt = DialAttempt(self._messenger, self._connection, ip, key, hello)
        try:
            if (failure := await attempt.failure) is Failure.UNREACHABLE:
                self._check_descriptors()
            return failure
        finally:
            with self._reactor:
                if attempt.won:
                    self._stop()
                else:
                    attempt.abandon()

    def _check_descriptors(self) -> None:
        """Neither ZMQ nor a resolver says so when it has failed for lack of one."""
        if why := descriptors.shortage():
            self._refusal = TransferError("limit", f"cannot dial {self._connection.address}: {why}")

    def _set_back(self, why: str, level: int = logging.INFO) -> None:
        address = self._connection.address
        with self._reactor:
            self._connection.handler.held_up(why)
        if why not in self._logged:
            self._logged.add(why)
            log.log(level, "dialing %s: %s; trying again", address, why, extra={"peer": address})
