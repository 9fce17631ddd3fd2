"""What a request says about its transfer. Clients write these fields, so each is checked."""

import hashlib
import re
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvxfer.control.address import parse_address
from kvxfer.errors import printable

_NAME = re.compile(r"[\w.:@=+-]{1,128}", re.ASCII)
_URL = re.compile(r"(?:http://)?((?:[\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):\d{1,5})/?", re.ASCII)
# vLLM makes an engine request of each prompt and sample, all with the same transfer_id.
_SAMPLE = re.compile(r"(\d+)_")
_PROMPT = re.compile(r"(?:\d+_)?cmpl-.*?-(\d+)(?:-[0-9a-f]{8})?")


class Ticket(NamedTuple):
    """What prefill and decode each work out from a request, and must agree on."""

    name: str
    num_tokens: int
    tag: bytes

    @property
    def first_id(self) -> str:
        return f"{self.name}/1"

    @property
    def second_id(self) -> str:
        """The attempt that follows if prefill is preempted during the first."""
        return f"{self.name}/2"


def asks(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, Mapping) and bool(params.get(flag))


def read_ticket(request: Any) -> Ticket:
    """All but the prompt's last token move: decode computes that one, to sample from it."""
    transfer_id = _name(request.kv_transfer_params, "transfer_id")
    found = (_PROMPT.fullmatch(request.request_id), _SAMPLE.match(request.request_id))
    index = ".".join(match[1][:8] if match else "0" for match in found)
    return Ticket(f"{transfer_id}/{index}", request.num_prompt_tokens - 1, _tag(request))


def read_prefill(request: Any) -> tuple[str, int, str]:
    """Return the host and port of prefill's bootstrap server, and the engine's id there."""
    params = request.kv_transfer_params
    url = params.get("remote_bootstrap_addr")
    if not isinstance(url, str) or not (match := _URL.fullmatch(url)):
        raise ValueError(
            f"remote_bootstrap_addr must be http://HOST:PORT, not {printable(repr(url), 80)}"
        )
    return *parse_address(match[1]), _name(params, "remote_engine_id")


def _name(params: Mapping[str, Any], key: str) -> str:
    value = params.get(key)
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise ValueError(
            f"{key} must be 1 to 128 letters, digits or ._:@=+-, not {printable(repr(value), 80)}"
        )
    return value


def _tag(request: Any) -> bytes:
    """A hash of all that the cache depends on, so that a prompt never gets another's."""
    adapter = request.lora_request and request.lora_request.lora_name
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    digest = hashlib.sha256(ascii((adapter, request.cache_salt, media)).encode())
    digest.update(array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.float().contiguous().cpu().numpy())
    return digest.digest()[:16]
