"""The contents of a worker's LoRA adapters."""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path

from kvxfer.integrations.vllm.digests import digest, sample_safetensors
from kvxfer.integrations.vllm.internals import watch

# All else in an adapter's configuration is a name, or shows in its tensors.
_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


class Adapters:
    """Samples each adapter whenever vLLM reads it, as its files may be replaced at any time."""

    def __init__(self, manager: Any, lora_config: Any) -> None:
        self._manager = manager
        self._settings = [str(lora_config.lora_dtype), sorted(lora_config.target_modules or ())]
        self._loaded: dict[int, str] = {}
        watch(manager, "_load_adapter", self._read)

    def digest(self, adapter: Any) -> str:
        """Of the adapter that vLLM has in memory for a LoRARequest, or else would read."""
        if adapter.lora_int_id in self._manager.list_adapters():
            return self._loaded.get(adapter.lora_int_id) or secrets.token_hex(8)
        return self._sample(adapter)

    def _read(self, lora_request: Any) -> None:
        resident = self._manager.list_adapters()
        self._loaded = {id: known for id, known in self._loaded.items() if id in resident}
        self._loaded[lora_request.lora_int_id] = self._sample(lora_request)

    def _sample(self, adapter: Any) -> str:
        """An adapter that cannot be read equals no other."""
        try:
            folder = Path(get_adapter_absolute_path(adapter.lora_path))
            config = json.loads((folder / "adapter_config.json").read_bytes())
            if (path := folder / "adapter_model.safetensors").exists():
                weights = sample_safetensors([path])[1]
            else:
                with open(min(folder.glob("adapter_model.*")), "rb") as file:
                    weights = hashlib.file_digest(file, "sha256").hexdigest()
        except (OSError, ValueError):
            return secrets.token_hex(8)
        return digest([weights, [config.get(key) or None for key in _SCALING], self._settings])
