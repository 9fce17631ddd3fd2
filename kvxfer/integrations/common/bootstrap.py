"""Prefill's bootstrap server, which tells routers and decode what engines and workers it has."""

import hmac
import http.client
import json
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from kvxfer.control.acceptor import RestingServer
from kvxfer.control.address import family_of, format_address
from kvxfer.control.auth import Key
from kvxfer.errors import SetupError, printable

log = logging.getLogger(__name__)
MAX_BODY = 1 << 20
MAX_CLIENTS = 128
TIMEOUT = 5.0


class Engine(NamedTuple):
    workers: list[str]
    held_back: int = 1
    """How many of a prompt's last tokens a vLLM prefill leaves to decode."""
    prefixes: str | None = None
    """Where it shares prefixes, if it does."""


def engine_id(dp_rank: int) -> str:
    """Routers ask only once, so the id must outlive a restart."""
    return f"kvxfer-dp{dp_rank}"


class Bootstrap(socketserver.ThreadingMixIn, RestingServer):
    """Serves `GET /query`, and `POST /register` to the other data-parallel ranks.

    `key` is what the ranks share, and others lack. With `secrets`, a rank needs one of those too.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(self, host: str, port: int, key: str, secrets: Sequence[Key] = ()) -> None:
        self.key, self.secrets = key, secrets
        self.engines: dict[str, Any] = {}
        self._clients: set[Any] = set()
        self.address_family = family_of(host)
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise SetupError(
                f"cannot listen on {format_address(host, port)}: {error.strerror}. "
                "Each prefill on a host needs a bootstrap_port of its own."
            ) from error
        threading.Thread(target=self.serve_forever, name="kvxfer-bootstrap", daemon=True).start()

    def add(
        self, dp_rank: int, workers: Sequence[str], held_back: int = 1, prefixes: str | None = None
    ) -> None:
        entry = {"engine_id": engine_id(dp_rank), "workers": list(workers), "held_back": held_back}
        self.engines[str(dp_rank)] = entry | ({"prefixes": prefixes} if prefixes else {})

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients.add(request)
        return len(self._clients) <= MAX_CLIENTS

    def shutdown_request(self, request: Any) -> None:
        self._clients.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a bootstrap request from %s failed", client_address, exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: Bootstrap
    timeout = TIMEOUT

    def do_GET(self) -> None:
        if self.path != "/query":
            self._answer(HTTPStatus.NOT_FOUND)
        elif engines := dict(self.server.engines):
            self._answer(HTTPStatus.OK, engines)
        else:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE)

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != "/register" or not length.isdecimal() or int(length) > MAX_BODY:
            return self._answer(HTTPStatus.BAD_REQUEST)
        body = self.rfile.read(int(length))
        given = self.headers.get("Authorization", "").encode().split()
        ours = _signatures(self.server.key, self.server.secrets, body)
        if not any(hmac.compare_digest(each, our.encode()) for each in given for our in ours):
            return self._answer(HTTPStatus.FORBIDDEN)
        self.server.add(*json.loads(body))
        self._answer(HTTPStatus.OK, {})

    def _answer(self, status: HTTPStatus, data: object = None) -> None:
        body = json.dumps({"error": status.phrase} if data is None else data).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug("bootstrap: %s", printable(format % args))


def register(
    host: str,
    port: int,
    key: str,
    dp_rank: int,
    workers: Sequence[str],
    timeout: float = 600,
    secrets: Sequence[Key] = (),
    held_back: int = 1,
    prefixes: str | None = None,
) -> None:
    """Add a data-parallel rank to rank 0's server, which may still be starting."""
    body = json.dumps([dp_rank, list(workers), held_back, prefixes]).encode()
    deadline = time.monotonic() + timeout
    while True:
        try:
            signed = " ".join(["HMAC", *_signatures(key, secrets, body)])
            _request(host, port, "POST", "/register", body, {"Authorization": signed})
            return
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError) or time.monotonic() > deadline:
                raise SetupError(
                    f"cannot register with {format_address(host, port)}: {error}. Data-parallel "
                    "ranks need the same engine_id, secret and bootstrap_port."
                ) from error
        time.sleep(0.2)


def query(host: str, port: int) -> dict[str, Engine]:
    """Return each engine by its id. Raises OSError or ValueError."""
    answer = _request(host, port, "GET", "/query", None, {})
    try:
        engines = {
            entry["engine_id"]: Engine(
                entry["workers"], entry.get("held_back", 1), entry.get("prefixes")
            )
            for entry in json.loads(answer).values()
        }
        if all(map(_is_valid, engines.values())):
            return engines
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        pass
    raise ValueError("it is not kvxfer's bootstrap server")


def _is_valid(engine: Engine) -> bool:
    workers, held_back, prefixes = engine
    listed = type(workers) is list and set(map(type, workers)) == {str}
    return listed and type(held_back) is int and held_back > 0 and isinstance(prefixes, str | None)


def _request(
    host: str, port: int, method: str, path: str, body: bytes | None, headers: dict[str, str]
) -> bytes:
    """One request, bounded in size and time, which follows no redirect and uses no proxy."""
    with closing(http.client.HTTPConnection(host, port, timeout=TIMEOUT)) as connection:
        connection.connect()
        # The socket's own timeout starts again with every byte.
        timer = threading.Timer(TIMEOUT, _cut, [connection.sock])
        timer.start()
        try:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise ValueError(f"it answered with status {response.status}")
                return response.read(MAX_BODY)
        except http.client.HTTPException as error:
            raise ConnectionError("it gave no HTTP answer") from error
        finally:
            timer.cancel()


def _cut(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _signatures(key: str, secrets: Sequence[Key], body: bytes) -> list[str]:
    """One for each secret, as two ranks may share only one during a rotation."""
    digest = hmac.digest(key.encode(), body, "sha256")
    return [each.proof(b"register", digest).hex() for each in secrets] or [digest.hex()]
