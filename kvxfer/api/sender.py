"""The prefill side."""

import os

from prometheus_client import CollectorRegistry

from kvxfer.api.view import Sends, secret_from
from kvxfer.cache.kvcache import KVCache
from kvxfer.control.auth import Secret
from kvxfer.endpoint.local import Options
from kvxfer.endpoint.sending import SendingEndpoint
from kvxfer.settings import Network
from kvxfer.util import checks


class Sender(Sends[SendingEndpoint]):
    """Sends requests' blocks from a pool, on threads of its own in this process.

    It is thread-safe, and only `connect`, `drain` and `close` block. The constructor raises
    ValueError for a bad argument, and SetupError for what this host lacks. One that is dropped
    unclosed closes itself after its last transfer.

    cache: the pool to send from.
    transport: `auto` takes the best one that passes a test copy with each peer. `rdma`,
        `cuda-ipc`, `shm` or `tcp` names one, which must then work.
    secret: text or bytes that both sides know, or two of them during a rotation. A `Path` counts as
        `secret_file`. The default comes from the variable KVXFER_SECRET or KVXFER_SECRET_FILE.
    secret_file: in place of `secret`, a file with one on each line. A change to it takes effect
        without a restart.
    listen: the "host:port" at which receivers ask for sends that have no `to`.
    insecure: allows listening beyond loopback without a secret.
    checksum: compares each layer's source and destination. It is enough that one side asks.
    network: settings of the NICs, ports and heartbeats.
    registry: where the metrics go. The default is prometheus_client's global registry.
    trace: fills in each transfer's `spans`.
    """

    def __init__(
        self,
        cache: KVCache,
        transport: str = "auto",
        secret: Secret = None,
        *,
        secret_file: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        insecure: bool = False,
        checksum: bool = False,
        network: Network | None = None,
        registry: CollectorRegistry | None = None,
        trace: bool = False,
    ) -> None:
        secret = secret_from(secret, secret_file)
        options = Options(listen, transport, secret, insecure, checksum, network, registry, trace)
        super().__init__(cache, lambda: SendingEndpoint(cache, options))

    def reject(self, id: str, why: str = "") -> None:
        """Say that an id will not be sent, so that receivers which ask for it fail at once."""
        checks.transfer_id(id)
        self._endpoint.reject(id, why)
