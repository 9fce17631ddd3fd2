"""The settings of `rdma_comm`, which has only the environment to take them from."""

import fcntl
import os
import socket
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from kvxfer.settings import Network, TransferSettings
from kvxfer.util import checks
from kvxfer.util.fields import Field, Settings, parse, variable
from kvxfer.util.fields import truth as truth

T = TypeVar("T")
_SIOCGIFADDR = 0x8915
_ORIGINAL_NAMES = {
    "gid_index": "KVCACHE_RDMA_GID_INDEX",
    "ib_timeout": "KVCACHE_IB_TIMEOUT",
    "relaxed_ordering": "KVCACHE_RELAX_ORDERING",
}
# FastDeploy assigns the addresses, and the communicator has a timeout of its own.
_LEFT_OUT = ("advertise", "data_port", "timeout")


def read(name: str, parser: Callable[[str], T], default: T) -> T:
    """An empty variable counts as unset. Raises ValueError, naming it, for a bad one."""
    text = os.environ.get(name, "").strip()
    try:
        return parser(text) if text else default
    except ValueError as error:
        raise ValueError(f"{name}={text!r} is wrong: {error}") from None


def seconds(text: str) -> float:
    return checks.seconds("it", float(text))


def endpoint_options(gpu_idx: int) -> dict[str, Any]:
    """The keyword arguments that both endpoints take."""
    return TransferSettings(**_given(TransferSettings)).options_with(network(gpu_idx))


def network(gpu_idx: int) -> Network:
    defaults: dict[str, Any] = {"ib_timeout": 18, "relaxed_ordering": False}  # the original's
    if nics := Network(nics=read("KVCACHE_RDMA_NICS", str, "")).nics:
        defaults["nics"] = [nics[gpu_idx % len(nics)]]
    return Network(**defaults | _given(Network))


def listen_host() -> str:
    named = read("KVXFER_LISTEN_HOST", str, "").strip("[]")
    return named or read("KVCACHE_SOCKET_IFNAME", _address_of, "127.0.0.1")


def variables(group: type[Settings]) -> dict[str, Field]:
    """A group's settings, by the names of their variables."""
    taken = (field for field in fields(group) if field.name not in _LEFT_OUT)
    return {_ORIGINAL_NAMES.get(field.name, variable(field)): field for field in taken}


def _given(group: type[Settings]) -> dict[str, Any]:
    found = {f.name: read(n, partial(parse, f, "it"), None) for n, f in variables(group).items()}
    return {name: value for name, value in found.items() if value is not None}


def _address_of(interface: str) -> str:
    with socket.socket() as handle:
        try:
            socket.if_nametoindex(interface)  # the ioctl would cut a long name short
            reply = fcntl.ioctl(handle, _SIOCGIFADDR, os.fsencode(interface).ljust(40, b"\0"))
        except OSError:
            raise ValueError("no interface of that name has an IPv4 address") from None
    return socket.inet_ntoa(reply[20:24])
