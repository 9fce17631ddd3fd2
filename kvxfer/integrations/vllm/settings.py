"""The operator's settings, from `kv_connector_extra_config`."""

import fnmatch
import ipaddress
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from kvxfer.control.address import is_loopback
from kvxfer.settings import TRANSPORTS, Network
from kvxfer.util import checks


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See docs/vllm.md for each field."""

    host: str = "127.0.0.1"
    bootstrap_port: int = 8998
    worker_port: int = 0
    prefill_hosts: Sequence[str] | None = None
    secret_file: str | None = None
    insecure: bool = False
    transport: str = "auto"
    timeout: float = 120.0
    checksum: bool = False
    check_weights: bool = True
    copy_at_end: bool | None = None
    export_fd: bool | None = None
    network: Network = field(default_factory=Network)

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Settings":
        """Raises ValueError, naming the setting, for one that is unknown or wrong."""
        network = config.get("network", {})
        if not isinstance(network, Mapping):
            raise ValueError(f"network must be an object, not {network!r}")
        for kind, given in ((cls, config), (Network, network)):
            for name in given:
                checks.choice("a setting", name, [known.name for known in fields(kind)])
        return cls(**{**config, "network": Network(**network)})

    def __post_init__(self) -> None:
        if not isinstance(self.host, str) or not self.host:
            raise ValueError(f"host must be a name or an IP address, not {self.host!r}")
        checks.integer("bootstrap_port", self.bootstrap_port, 1, 65535)
        checks.integer("worker_port", self.worker_port, 0, 65535)
        checks.choice("transport", self.transport, TRANSPORTS)
        object.__setattr__(self, "timeout", checks.seconds("timeout", self.timeout))
        for name in ("insecure", "checksum", "check_weights", "copy_at_end", "export_fd"):
            automatic = getattr(self, name) is None and getattr(Settings, name) is None
            if not (automatic or isinstance(getattr(self, name), bool)):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if not isinstance(self.secret_file, str | None):
            raise ValueError("secret_file must be a path")
        hosts = self.prefill_hosts
        if not isinstance(hosts, list | tuple | None) or not all(
            isinstance(host, str) and ("/" not in host or _network(host)) for host in hosts or ()
        ):
            raise ValueError(f"prefill_hosts must list names, addresses or networks, not {hosts!r}")

    @cached_property
    def secret(self) -> str:
        """The text of the secrets, or "" if there is none."""
        if self.secret_file:
            return Path(self.secret_file).read_text().strip()
        return os.environ.get("KVXFER_SECRET", "").strip()

    @property
    def common(self) -> dict[str, Any]:
        """The arguments that a Sender and a Receiver share."""
        return {
            "transport": self.transport,
            "secret": Path(self.secret_file) if self.secret_file else None,
            "insecure": self.insecure,
            "checksum": self.checksum,
            "network": self.network,
        }

    def may_dial(self, host: str) -> bool:
        """Whether decode may connect to a host that a request names. No name is resolved."""
        if self.prefill_hosts is None:
            return is_loopback(host) or bool(self.secret)
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            names = (entry for entry in self.prefill_hosts if not _network(entry))
            return any(fnmatch.fnmatchcase(host.lower(), name.lower()) for name in names)
        return any(address in net for net in map(_network, self.prefill_hosts) if net)


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
