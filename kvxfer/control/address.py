"""Addresses as people write them: `host:port`, with an IPv6 host in brackets."""

import ipaddress
import re
import socket
from typing import Any

from kvxfer.errors import SetupError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]{1,253})):([0-9]{1,5})", re.A)


def parse_address(text: object) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text) if isinstance(text, str) else None
    if not match or int(match[3]) > 65535 or (match[1] and not _as_ip(match[1])):
        raise ValueError(f"{text!r} is not an address: write host:port, or [host]:port for IPv6")
    return match[1] or match[2], int(match[3])


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Names other than `localhost` are not looked up, and do not count."""
    ip = _as_ip(host)
    return ip.is_loopback if ip else host == "localhost"


def is_ip(host: str) -> bool:
    return _as_ip(host) is not None


def is_wildcard(host: str) -> bool:
    ip = _as_ip(host)
    return ip is not None and ip.is_unspecified


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def resolve(host: str) -> str:
    """Return a host's IP address, IPv4 if it has both. Blocks for a name."""
    return resolve_all(host)[0]


def resolve_all(host: str) -> list[str]:
    """Return a host's IP addresses, those of IPv4 first, or raise SetupError. Blocks for a name."""
    if is_ip(host):
        return [host]
    try:
        found: list[Any] = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot resolve the host {host!r}: {error}") from None
    found = sorted(found, key=lambda entry: entry[0] != socket.AF_INET)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def advertised(host: str, port: int, advertise: str | None) -> str:
    """Return the address that peers should dial for a listener. It is never a wildcard."""
    if advertise:
        bare = advertise.removeprefix("[").removesuffix("]")
        whole = format_address(bare, port) if _as_ip(bare) or ":" not in advertise else advertise
        host, port = parse_address(whole)
        if is_wildcard(host):
            raise ValueError(f"advertise must be a host that peers can reach, not {advertise!r}")
    elif is_wildcard(host):
        host = socket.gethostname()
    return format_address(host, port)


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
