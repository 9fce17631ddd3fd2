"""The metrics port: /metrics, /healthz, /readyz and /status."""

import json
import threading
from collections.abc import Callable
from http.server import ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from kvxfer.control.acceptor import RestingServer
from kvxfer.control.address import family_of, format_address, is_loopback, parse_address
from kvxfer.errors import SetupError

Status = Callable[[], dict[str, Any] | None]


class WebServer(RestingServer, ThreadingHTTPServer):
    """Serves from its own thread until closed. While `status()` is None, every route is 503."""

    def __init__(self, address: str, registry: CollectorRegistry, status: Status) -> None:
        host, port = parse_address(address)
        self.address_family = family_of(host)
        self.status = status
        try:
            super().__init__((host, port), _Handler.factory(registry))
        except OSError as error:
            raise SetupError(f"cannot serve --metrics on {address}: {error.strerror}") from None
        self.address = format_address(host, self.socket.getsockname()[1])
        threading.Thread(target=self.serve_forever, name="kvxfer-http", daemon=True).start()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own waits for a reverse DNS lookup

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # a scraper that hangs up is no concern of ours

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(MetricsHandler):
    server: WebServer
    timeout = 10

    def do_GET(self) -> None:
        route, status = self.path.partition("?")[0], self.server.status()
        if status is None:
            self._answer(503, "starting")
        elif route == "/metrics":
            super().do_GET()
        elif route in ("/healthz", "/readyz"):
            if not status["healthy"]:
                self._answer(503, "unhealthy")
            elif route == "/readyz" and status["draining"]:
                self._answer(503, "draining")
            else:
                self._answer(200, "ok")
        elif route != "/status":
            self._answer(404, "try /metrics, /healthz, /readyz or /status")
        elif is_loopback(self.client_address[0].removeprefix("::ffff:")):
            self._answer(200, json.dumps(status), "application/json")
        else:
            self._answer(403, "/status names peers and transfers, so it answers on loopback only")

    def _answer(self, code: int, text: str, kind: str = "text/plain") -> None:
        body = f"{text}\n".encode()
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
