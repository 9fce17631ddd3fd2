"""The operator's settings, from `kv_connector_extra_config`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kvxfer.control.address import format_address, is_ip, parse_address
from kvxfer.integrations.common.settings import EngineSettings
from kvxfer.settings import Network
from kvxfer.util import checks, variables
from kvxfer.util.fields import kind_of, setting


@dataclass(frozen=True, kw_only=True)
class Settings(EngineSettings):
    """Each field is a key. docs/vllm.md says more about each."""

    host: str = setting("127.0.0.1", "Where prefill listens, and a server that shares.")
    bootstrap_port: int = setting(8998, "Where decode finds prefill's workers.", low=1, high=65535)
    export_fd: bool | None = setting(None, "Make vLLM's extensible cache shareable.")
    quantize: bool = setting(False, "Let an fp8 decode take a 16-bit prefill's cache.")
    share_prefixes: bool = setting(False, "Offer the prefix cache to peers, and fetch from theirs.")
    prefix_peers: Sequence[str] = setting((), "Servers to share with, beside the linked ones.")
    prefix_port: int = setting(0, "Where peers link to share prefixes; 0 for any.", high=65535)
    prefix_timeout: float = setting(1.0, "Seconds that a fetch may lose.", low=0.001)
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
        if not self.share_prefixes and (self.prefix_peers or self.prefix_port):
            raise ValueError("prefix_peers and prefix_port need share_prefixes")
        if self.share_prefixes and not self.check_weights:
            raise ValueError(
                "share_prefixes needs check_weights, or the server could offer what other weights "
                "have computed"
            )
        for host, _ in map(parse_address, self.prefix_addresses):
            if is_ip(host) and not self.may_dial(host):
                raise ValueError(f"prefix_peers has {host}: list it in prefill_hosts too")

    @property
    def prefix_addresses(self) -> list[str]:
        """`prefix_peers`, where one without a port has our own."""
        peers, found = self.prefix_peers, []
        if not isinstance(peers, list | tuple) or not all(isinstance(each, str) for each in peers):
            raise ValueError(f"prefix_peers must be a list of hosts or addresses, not {peers!r}")
        for peer in peers:
            bare = is_ip(peer) or ":" not in peer
            address = format_address(peer, self.prefix_port) if bare else peer
            try:
                port = parse_address(address)[1]
            except ValueError as error:
                raise ValueError(f"in prefix_peers, {error}") from None
            if not port:
                raise ValueError(f"in prefix_peers, {peer!r} needs a port, or else set prefix_port")
            found.append(address)
        return list(dict.fromkeys(found))

    @property
    def common(self) -> dict[str, Any]:
        """The arguments that a Sender and a Receiver share."""
        return self.options_with(self.network)
