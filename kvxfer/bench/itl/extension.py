"""The receiving side of a replay, inside a vLLM worker's process."""

import json
from typing import Any

from kvxfer.bench.transfer.replay import Replay
from kvxfer.bench.transfer.side import Place
from kvxfer.settings import EndpointSettings


class Extension:
    """For `--worker-extension-cls`, which mixes it into vLLM's worker. Hence the prefixed names."""

    device: Any
    _kvxfer_replay: Replay | None = None

    def kvxfer_replay(self, call: str) -> list[Any]:
        """Call a method of the `Replay`. `POST /collective_rpc` takes text, and returns lists."""
        if self._kvxfer_replay is None:
            settings = EndpointSettings(transport="tcp", device=str(self.device))
            self._kvxfer_replay = Replay(Place(False, settings))
        method, *arguments = json.loads(call)
        return [getattr(self._kvxfer_replay, method)(*arguments)]
