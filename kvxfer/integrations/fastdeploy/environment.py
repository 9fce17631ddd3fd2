"""The settings of `rdma_comm`, which has only the environment to take them from."""

import fcntl
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kvxfer.settings import TRANSPORTS, Network
from kvxfer.util import checks

T = TypeVar("T")
_SIOCGIFADDR = 0x8915
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def read(name: str, parse: Callable[[str], T], default: T) -> T:
    """An empty variable counts as unset. Raises ValueError, naming it, for a bad one."""
    text = os.environ.get(name, "").strip()
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise ValueError(f"{name}={text!r} is wrong: {error}") from None


def truth(text: str) -> bool:
    checks.choice("it", text.lower(), _TRUE + _FALSE)
    return text.lower() in _TRUE


def seconds(text: str) -> float:
    return checks.seconds("it", float(text))


_NETWORK: dict[str, tuple[str, Callable[[str], Any]]] = {
    "KVCACHE_RDMA_GID_INDEX": ("gid_index", int),
    "KVCACHE_IB_TIMEOUT": ("ib_timeout", int),
    "KVCACHE_RELAX_ORDERING": ("relaxed_ordering", truth),
    "KVXFER_NICS": ("nics", str),
    "KVXFER_TRAFFIC_CLASS": ("traffic_class", int),
    "KVXFER_SERVICE_LEVEL": ("service_level", int),
    "KVXFER_MTU": ("mtu", int),
    "KVXFER_GPU_MEMORY": ("gpu_memory", str),
    "KVXFER_TCP_STREAMS": ("tcp_streams", int),
    "KVXFER_SOCKET_DIR": ("socket_dir", str),
    "KVXFER_PEER_TIMEOUT": ("peer_timeout", float),
}


def end_options(gpu_idx: int) -> dict[str, Any]:
    """The keyword arguments that both ends take."""
    return {
        "transport": read("KVXFER_TRANSPORT", _transport, "auto"),
        "secret": read("KVXFER_SECRET_FILE", Path, None),
        "insecure": read("KVXFER_INSECURE", truth, False),
        "checksum": read("KVXFER_CHECKSUM", truth, False),
        "network": network(gpu_idx),
    }


def network(gpu_idx: int) -> Network:
    values: dict[str, Any] = {"ib_timeout": 18, "relaxed_ordering": False}  # the original's
    if nics := Network(nics=read("KVCACHE_RDMA_NICS", str, "")).nics:
        values["nics"] = [nics[gpu_idx % len(nics)]]
    for name, (field, parse) in _NETWORK.items():

        def checked(text: str, field: str = field, parse: Callable[[str], Any] = parse) -> Any:
            return getattr(Network(**{field: parse(text)}), field)

        if (value := read(name, checked, None)) is not None:
            values[field] = value
    return Network(**values)


def listen_host() -> str:
    named = read("KVXFER_LISTEN_HOST", str, "").strip("[]")
    return named or read("KVCACHE_SOCKET_IFNAME", _address_of, "127.0.0.1")


def _transport(text: str) -> str:
    checks.choice("it", text, TRANSPORTS)
    return text


def _address_of(interface: str) -> str:
    with socket.socket() as handle:
        try:
            socket.if_nametoindex(interface)  # the ioctl would cut a long name short
            reply = fcntl.ioctl(handle, _SIOCGIFADDR, os.fsencode(interface).ljust(40, b"\0"))
        except OSError:
            raise ValueError("no interface of that name has an IPv4 address") from None
    return socket.inet_ntoa(reply[20:24])
