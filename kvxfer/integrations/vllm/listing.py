"""How a prefill engine makes its workers known: on its own bootstrap server, or on rank 0's."""

import re
from collections.abc import Sequence
from typing import Any

from kvxfer.control.address import is_wildcard, parse_address
from kvxfer.integrations.common import bootstrap
from kvxfer.integrations.vllm.engine import held_back
from kvxfer.integrations.vllm.params import Prefill
from kvxfer.integrations.vllm.settings import Settings


class Listing:
    def __init__(self, config: Any, settings: Settings) -> None:
        self.prefill: Prefill | None = None
        """Where decode finds this engine, once it is published."""
        self._config, self._settings = config, settings
        self._server: bootstrap.Bootstrap | None = None

    def publish(self, workers: Sequence[str], prefixes: str | None = None) -> None:
        """Called at start, and again after sleep. At `prefixes`, the engine shares those."""
        settings, parallel, rank = self._settings, self._config.parallel_config, self._dp_rank()
        # The ranks of one server share vLLM's random engine id, but for its suffix.
        key = re.sub(r"(_dp\d+)+$", "", self._config.kv_transfer_config.engine_id)
        host, port, advertised = (
            settings.host,
            settings.bootstrap_port,
            parse_address(workers[0])[0],
        )
        if rank == 0:
            self._server = self._server or bootstrap.Bootstrap(host, port, key, settings.keys)
            self._server.add(0, workers, held_back(self._config), prefixes)
        else:
            if is_wildcard(host) and parallel.local_engines_only:
                host = "localhost"
            elif is_wildcard(host):
                host = parallel.data_parallel_master_ip
                if parallel.data_parallel_rank_local != rank:  # rank 0 is on another host
                    advertised = host
            bootstrap.register(
                host,
                port,
                key,
                rank,
                workers,
                secrets=settings.keys,
                held_back=held_back(self._config),
                prefixes=prefixes,
            )
        self.prefill = Prefill(advertised, port, bootstrap.engine_id(rank))

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None

    def _dp_rank(self) -> int:
        """This engine's rank among those behind its HTTP address, as a router counts them."""
        parallel = self._config.parallel_config
        if parallel.data_parallel_external_lb:
            return 0
        if parallel.data_parallel_hybrid_lb:
            return int(parallel.data_parallel_rank_local or 0)
        return int(parallel.data_parallel_index)
