"""The operator's settings, from `kv_connector_extra_config`."""

import fnmatch
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from kvxfer.control import auth
from kvxfer.control.address import is_loopback
from kvxfer.settings import Network, TransferSettings
from kvxfer.util import checks, variables
from kvxfer.util.fields import kind_of, setting


@dataclass(frozen=True, kw_only=True)
class Settings(TransferSettings):
    """Each field is a key. docs/vllm.md says more about each."""

    host: str = setting("127.0.0.1", "Where prefill listens.")
    bootstrap_port: int = setting(8998, "Where decode finds prefill's workers.", low=1, high=65535)
    worker_port: int = setting(0, "The first of the workers' ports; 0 for any.", high=65535)
    prefill_hosts: Sequence[str] | None = setting(None, "The hosts that decode may dial.")
    check_weights: bool = setting(True, "Refuse a prefill with other weights.")
    copy_at_end: bool | None = setting(None, "Copy once, after the last layer.")
    export_fd: bool | None = setting(None, "Make vLLM's extensible cache shareable.")
    network: Network = setting(Network, "Has the fields of `Network`.")  # type: ignore[arg-type]

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Settings":
        """Raises ValueError, naming the setting, for one that is unknown or wrong."""
        variables.warn_of_unknown()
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
        super().__post_init__()
        object.__setattr__(self, "timeout", checks.seconds("timeout", self.timeout))
        for field in fields(self):
            value = getattr(self, field.name)
            if kind_of(field) is bool and not isinstance(value, field.type):  # type: ignore[arg-type]
                raise ValueError(f"{field.name} must be true or false, not {value!r}")
        if not isinstance(self.secret_file, str | Path | None):
            raise ValueError("secret_file must be a path")
        hosts = self.prefill_hosts
        if not isinstance(hosts, list | tuple | None) or not all(
            isinstance(host, str) and ("/" not in host or _network(host)) for host in hosts or ()
        ):
            raise ValueError(f"prefill_hosts must list names, addresses or networks, not {hosts!r}")

    @cached_property
    def keys(self) -> Sequence[auth.Key]:
        """The keys of the secrets, which follow their file."""
        return auth.load_keys(Path(self.secret_file) if self.secret_file else None)

    @property
    def common(self) -> dict[str, Any]:
        """The arguments that a Sender and a Receiver share."""
        return self.options_with(self.network)

    def may_dial(self, host: str) -> bool:
        """Whether decode may connect to a host that a request names. No name is resolved."""
        if self.prefill_hosts is None:
            return is_loopback(host) or bool(self.secret_file or self.keys)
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
