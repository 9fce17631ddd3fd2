"""What a request says about its transfer, and what prefill answers.

Clients write these fields, so each is checked. docs/vllm.md has the routers' dialects.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvxfer.control.address import format_address, parse_address
from kvxfer.errors import printable
from kvxfer.protocol.contents import Contents
from kvxfer.util.limits import MAX_PRIORITY, MIN_PRIORITY

_NAME = re.compile(r"[\w.:@=+-]{1,128}", re.ASCII)
_HOST = re.compile(r"[\w.-]{1,253}|[0-9a-fA-F:.]{2,45}", re.ASCII)
_URL = re.compile(r"(?:http://)?((?:[\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):\d{1,5})/?", re.ASCII)
# vLLM makes an engine request of each prompt and sample, and wraps X-Request-Id in their ids.
_SAMPLE = re.compile(r"(\d+)_")
_COMPLETION = re.compile(r"(?:\d+_)?cmpl-(.*?)-(\d+)(?:-[0-9a-f]{8})?")
_OTHER = re.compile(r"(?:\d+_)?(?:chatcmpl-|generate-tokens-)?(.*?)(?:-[0-9a-f]{8})?", re.DOTALL)


class TransferKey(NamedTuple):
    """What prefill and decode each work out from a request, and must agree on."""

    name: str
    """TRANSFER/PROMPT.SAMPLE"""
    num_tokens: int
    tag: bytes = b""
    """What a peer compares if it cannot compare `contents`."""
    contents: Contents = {}  # noqa: RUF012
    adapter: Any = None
    """vLLM's LoRARequest. Only the workers know what it has loaded."""

    def all_contents(self, layers: Mapping[str, str], adapters: Callable[[Any], str]) -> Contents:
        """Add what only a worker knows: its layers, and what the adapter has loaded."""
        adapter = "none" if self.adapter is None else adapters(self.adapter)
        return {**self.contents, "layers": layers, "adapter": {"content": adapter}}

    @property
    def first_id(self) -> str:
        return f"{self.name}/1"

    @property
    def second_id(self) -> str:
        """The attempt that follows if prefill is preempted during the first."""
        return f"{self.name}/2"

    @staticmethod
    def name_in(id: str) -> str:
        """The name of the key whose first or second id this is."""
        return id.rpartition("/")[0]

    @property
    def prompt(self) -> str:
        """What the samples of one prompt have in common."""
        return self.name.rpartition(".")[0]

    @property
    def whole_request(self) -> "TransferKey":
        """Never sent. Declining it declines every prompt and sample of the HTTP request."""
        return TransferKey(f"{self.name.partition('/')[0]}/all", 0)


class Prefill(NamedTuple):
    """A prefill engine: its bootstrap server, and its id there."""

    host: str
    port: int
    engine: str


class Unpaired(ValueError):
    """The request is in order, but nothing in it lets prefill and decode find each other."""


def asks(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, Mapping) and bool(params.get(flag))


def given_transfer_id(request: Any) -> str | None:
    params = request.kv_transfer_params
    return None if params.get("transfer_id") is None else _name(params, "transfer_id")


def header_of(request: Any) -> str:
    """The request's X-Request-Id; a random id if it had none."""
    match = _COMPLETION.fullmatch(request.request_id) or _OTHER.fullmatch(request.request_id)
    assert match is not None
    return match[1]


def transfer_id_of(header: str) -> str:
    return hashlib.sha256(ascii(header).encode()).hexdigest()[:32]


def wanted_transfer_id(request: Any) -> str:
    """Decode's side: the router's or prefill's `transfer_id`, or else the one of the header."""
    if given := given_transfer_id(request):
        return given
    header = request.kv_transfer_params.get("remote_request_id")
    if not isinstance(header, str):
        raise ValueError("kv_transfer_params needs a transfer_id or a remote_request_id")
    # vLLM tells of a request that it has refused by a stand-in, which has an id of its own.
    if header not in request.request_id and not request.abort_immediately:
        raise Unpaired("its API ignores X-Request-Id, and the router gave no transfer_id")
    return transfer_id_of(header)


def read_key(request: Any, transfer_id: str, held_back: int = 1) -> TransferKey:
    """All but the prompt's last `held_back` tokens move. Decode computes those."""
    prompt, sample = _COMPLETION.fullmatch(request.request_id), _SAMPLE.match(request.request_id)
    index = f"{prompt[2][:8] if prompt else 0}.{sample[1][:8] if sample else 0}"
    num_tokens = max(request.num_prompt_tokens - held_back, 0)
    return TransferKey(f"{transfer_id}/{index}", num_tokens, adapter=request.lora_request)


def prefix_key(id: str, name: bytes, num_tokens: int, model: Contents, adapter: Any) -> TransferKey:
    """For a shared prefix. It has only one attempt, whose id is the key's name."""
    return TransferKey(id, num_tokens, name, {**model, "prefix": {"name": name.hex()}}, adapter)


def read_priority(request: Any) -> int:
    """In vLLM a lower number goes first, and in kvxfer a higher one."""
    return max(MIN_PRIORITY, min(-int(request.priority), MAX_PRIORITY))


def read_prefill(request: Any) -> Prefill:
    params = request.kv_transfer_params
    url, host, port = map(params.get, ("remote_bootstrap_addr", "remote_host", "remote_port"))
    if url is None and host is not None:
        if not isinstance(host, str) or not _HOST.fullmatch(host):
            raise ValueError(f"remote_host must be a name or an IP address, not {_shown(host)}")
        # Routers that pass JSON through protobuf turn every number into a float.
        if type(port) not in (int, float) or port not in range(1, 65536):
            raise ValueError(f"remote_port must be a port, not {_shown(port)}")
        url = format_address(host, int(port))
    if not isinstance(url, str) or not (match := _URL.fullmatch(url)):
        raise ValueError(f"remote_bootstrap_addr must be http://HOST:PORT, not {_shown(url)}")
    return Prefill(*parse_address(match[1]), _name(params, "remote_engine_id"))


def answer(request: Any, transfer_id: str, prefill: Prefill, tp_size: int) -> dict[str, Any]:
    """Prefill's `kv_transfer_params`. A router may pass them on to decode as they are."""
    return {
        "do_remote_prefill": True,  # vLLM adds its cached tokens and M-RoPE delta
        "do_remote_decode": False,
        "transfer_id": transfer_id,
        "remote_request_id": header_of(request),
        "remote_engine_id": prefill.engine,
        "remote_host": prefill.host,
        "remote_port": prefill.port,
        "remote_bootstrap_addr": f"http://{format_address(prefill.host, prefill.port)}",
        # With these two, a router keeps our address, and from then on calls both sides together.
        "transfer_mode": "push",
        "tp_size": tp_size,
    }


def _name(params: Mapping[str, Any], key: str) -> str:
    value = params.get(key)
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise ValueError(f"{key} must be 1 to 128 letters, digits or ._:@=+-, not {_shown(value)}")
    return value


def _shown(value: object) -> str:
    return printable(repr(value), 80)
