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
from kvxfer.util.variables import given, warn_of_unknown, warn_once

T = TypeVar("T")
_SIOCGIFADDR = 0x8915
_ORIGINAL_NAMES = {
    "gid_index": "KVCACHE_RDMA_GID_INDEX",
    "ib_timeout": "KVCACHE_IB_TIMEOUT",
    "relaxed_ordering": "KVCACHE_RELAX_ORDERING",
}
_LOGGING = "kvxfer logs through Python's `logging`, and KVCACHE_DEBUG=1 logs everything"
_WITHOUT_EFFECT = {
    "KVCACHE_GDRCOPY_FLUSH_ENABLE": "decode always flushes what a NIC has written to its GPU",
    "KVCACHE_DEBUG_FILE": _LOGGING,
    "KVCACHE_DEBUG_OUTPUT": _LOGGING,
    "KVCACHE_ERROR_FILE": _LOGGING,
    "KV_IS_DEBUG_ENABLED": _LOGGING,
}
_ALSO_READ = ("KVCACHE_DEBUG", "KVCACHE_RDMA_NICS", "KVCACHE_SOCKET_IFNAME", "KVCACHE_VERIFY_READ")
# FastDeploy assigns the addresses, and the communicator has a timeout of its own.
_LEFT_OUT = ("advertise", "data_port", "timeout")


def read(name: str, parser: Callable[[str], T], default: T) -> T:
    """An empty variable counts as unset. Raises ValueError, naming it, for a bad one."""
    text = given(name).strip()
    try:
        return parser(text) if text else default
    except ValueError as error:
        raise ValueError(f"{name}={text!r} is wrong: {error}") from None


def seconds(text: str) -> float:
    return checks.seconds("it", float(text))


def endpoint_options(gpu_idx: int) -> dict[str, Any]:
    """The keyword arguments that both endpoints take. Warns of variables that have no effect."""
    _warn_of_ignored()
    defaults: dict[str, Any] = {"checksum": read("KVCACHE_VERIFY_READ", truth, False)}
    return TransferSettings(**defaults | _given(TransferSettings)).options_with(network(gpu_idx))


def network(gpu_idx: int) -> Network:
    defaults: dict[str, Any] = {"ib_timeout": 18, "relaxed_ordering": False}  # the original's
    if nics := Network(nics=read("KVCACHE_RDMA_NICS", str, "")).nics:
        defaults["nics"] = [nics[gpu_idx % len(nics)]]
    return Network(**defaults | _given(Network))


def listen_host() -> str:
    named = read("KVXFER_LISTEN_HOST", str, "").strip("[]")
    return named or read("KVCACHE_SOCKET_IFNAME", _address_of, "127.0.0.1")


def listen_port(port: str) -> str:
    """As in the original, the variable moves decode's port, and not the one that prefill dials."""
    return read(
        "SET_RDMA_DEST_PORT", lambda text: str(checks.integer("it", int(text), 1, 65535)), port
    )


def variables(group: type[Settings]) -> dict[str, Field]:
    """A group's settings, by the names of their variables."""
    taken = (field for field in fields(group) if field.name not in _LEFT_OUT)
    return {_ORIGINAL_NAMES.get(field.name, variable(field)): field for field in taken}


def _warn_of_ignored() -> None:
    warn_of_unknown()
    warn_of_unknown("KVCACHE", {*_ORIGINAL_NAMES.values(), *_ALSO_READ, *_WITHOUT_EFFECT})
    taken = variables(Network)
    instead = {variable(taken[name]): f"set {name}" for name in _ORIGINAL_NAMES.values()}
    for name, why in (_WITHOUT_EFFECT | instead).items():
        if given(name):
            warn_once(name, f"has no effect: {why}")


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
