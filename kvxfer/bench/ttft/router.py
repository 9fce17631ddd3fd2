"""The calls that `vllm-router` makes with its default flags, without its hop."""

import http.client
import json
import time
import uuid
from typing import Any, NamedTuple

from kvxfer.bench.ttft.servers import Server, read
from kvxfer.errors import SetupError

_PATH = "/v1/completions"
_ADDRESS = ("remote_engine_id", "remote_host", "remote_port", "tp_size")
_FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


class Timing(NamedTuple):
    """Seconds from the first call."""

    prefill: float
    first_token: float


class Router:
    """Without `together`, and for its first request, it calls decode with prefill's answer."""

    def __init__(self, prefill: Server, decode: Server | None = None, together: bool = False):
        self.prefill, self.decode, self._together = prefill, decode, together
        self._address: dict[str, Any] | None = None

    def time(self, prompt: list[int]) -> Timing:
        """Ask for one token."""
        header = uuid.uuid4().hex
        start = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0})[:-1]

        def call(server: Server, params: object) -> http.client.HTTPConnection:
            body = f'{start}, "kv_transfer_params": {json.dumps(params)}}}'
            return server.open("POST", _PATH, body, header)

        began = time.perf_counter()
        first, second = call(self.prefill, self.decode and _FOR_PREFILL), None
        if self.decode and self._address:
            known = {"do_remote_prefill": True, "do_remote_decode": False, **self._address}
            second = call(self.decode, known | {"remote_request_id": header})
        params = _answer(first)["kv_transfer_params"]
        prefilled = time.perf_counter() - began
        if self.decode:
            _answer(second or call(self.decode, params))
            if self._together:
                self._address = {key: params[key] for key in _ADDRESS}
        return Timing(prefilled, time.perf_counter() - began)


def _answer(connection: http.client.HTTPConnection) -> Any:
    status, text = read(connection)
    if status != 200:
        raise SetupError(f"a server answered {status}: {text[:200]}")
    return json.loads(text)
