"""The decode side."""

import os
from collections.abc import Callable

from prometheus_client import CollectorRegistry

from kvxfer.api.view import Receives, secret_from
from kvxfer.cache.kvcache import KVCache
from kvxfer.control.auth import Secret
from kvxfer.endpoint.local import Options
from kvxfer.endpoint.receiving import ReceivingEndpoint
from kvxfer.endpoint.transfer import Offer
from kvxfer.settings import Network
from kvxfer.util import checks


class Receiver(Receives[ReceivingEndpoint]):
    """Receives requests' blocks into a pool, on threads of its own in this process.

    It is thread-safe, and only `connect`, `drain` and `close` block. The arguments that are not
    listed here, and the errors, are as for `Sender`.

    listen: the "host:port" that senders dial, with port 0 for any free one. It may be None if
        every `expect` names its `source`.
    on_offer: is called with each new `Offer`, on the thread that runs the endpoint's callbacks. It
        may make any call, but while it blocks, the other callbacks wait.
    copy_at_end: on `shm` and `cuda-ipc`, copies once, after the last layer. Two processes on one
        GPU take turns, so a copy for each layer would interrupt the prefill each time. None
        chooses for each sender: true if its pool is on the same GPU.
    """

    def __init__(
        self,
        cache: KVCache,
        listen: str | None = "127.0.0.1:0",
        transport: str = "auto",
        secret: Secret = None,
        *,
        secret_file: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        checksum: bool = False,
        network: Network | None = None,
        registry: CollectorRegistry | None = None,
        trace: bool = False,
        on_offer: Callable[[Offer], object] | None = None,
        copy_at_end: bool | None = False,
    ) -> None:
        secret = secret_from(secret, secret_file)
        if on_offer is not None:
            checks.function("on_offer", on_offer)
        options = Options(
            listen, transport, secret, insecure, checksum, network, registry, trace, copy_at_end
        )
        super().__init__(cache, lambda: ReceivingEndpoint(cache, options, on_offer))
