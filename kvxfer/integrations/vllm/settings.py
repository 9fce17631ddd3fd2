"""The operator's settings, from `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kvxfer.integrations.common.settings import EngineSettings
from kvxfer.settings import Network
from kvxfer.util import checks, variables
from kvxfer.util.fields import kind_of, setting


@dataclass(frozen=True, kw_only=True)
class Settings(EngineSettings):
    """Each field is a key. docs/vllm.md says more about each."""

    host: str = setting("127.0.0.1", "Where prefill listens.")
    bootstrap_port: int = setting(8998, "Where decode finds prefill's workers.", low=1, high=65535)
    export_fd: bool | None = setting(None, "Make vLLM's extensible cache shareable.")
    quantize: bool = setting(False, "Let an fp8 decode take a 16-bit prefill's cache.")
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

    @property
    def common(self) -> dict[str, Any]:
        """The arguments that a Sender and a Receiver share."""
        return self.options_with(self.network)
