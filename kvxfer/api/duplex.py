"""A rank that both holds caches and fetches them."""

import os

from prometheus_client import CollectorRegistry

from kvxfer.api.view import Receives, Sends, secret_from
from kvxfer.cache.kvcache import KVCache
from kvxfer.control.auth import Secret
from kvxfer.endpoint.duplex import DuplexEndpoint
from kvxfer.endpoint.interface import Endpoint
from kvxfer.endpoint.local import Options
from kvxfer.settings import Network


class Duplex(Sends[DuplexEndpoint], Receives[DuplexEndpoint]):
    """Sends from one pool and receives into it. Its arguments are those of `Sender`.

    Other ranks ask for its sends at `address`, and each of its own `expect`s names a `source`.
    So `connect` takes a source, and `reject` without `source` refuses a send of its own.

    Any number of sends may read a block together. But `expect` raises ValueError for a block that
    is being sent, and `send` and `Transfer.extend` for one that is being received.
    """

    def __init__(
        self,
        cache: KVCache,
        listen: str = "127.0.0.1:0",
        transport: str = "auto",
        secret: Secret = None,
        *,
        secret_file: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        checksum: bool = False,
        network: Network | None = None,
        registry: CollectorRegistry | None = None,
        trace: bool = False,
    ) -> None:
        secret = secret_from(secret, secret_file)
        options = Options(listen, transport, secret, insecure, checksum, network, registry, trace)
        super().__init__(cache, lambda: DuplexEndpoint(cache, options))

    def _needs(self, sending: bool, what: str) -> Endpoint:
        return self._endpoint if sending else self._endpoint.receiving
