"""The local endpoint that sends."""

from collections.abc import Callable

from kvxfer.cache.kvcache import KVCache
from kvxfer.control.reactor import locked
from kvxfer.endpoint.completion import Completion
from kvxfer.endpoint.local import LocalEndpoint, Options
from kvxfer.endpoint.stream import Progress
from kvxfer.endpoint.transfer import Transfer
from kvxfer.native import _core
from kvxfer.protocol.requests import SendRequest, Slot
from kvxfer.protocol.sending import SendMachine
from kvxfer.util.latch import Latch
from kvxfer.util.limits import MAX_TRANSFERS


class SendingEndpoint(LocalEndpoint[SendMachine]):
    """`on_news` is the machine's. It is called under the lock, and must be quick."""

    def __init__(
        self, cache: KVCache, options: Options, on_news: Callable[[str], object] | None = None
    ) -> None:
        super().__init__(cache, options, SendMachine, sending=True)
        self._machine.on_news = on_news
        assert self.progress_table is not None
        table, layers = self.progress_table.native, cache.spec.held_layers
        self.progress = Progress(table, range(MAX_TRANSFERS), layers, self._order)
        self._start()

    def send(self, request: SendRequest, slot: Slot | None = None) -> Transfer:
        """With a `slot`, another process publishes the layers there."""
        if not (request.to or self.address):
            raise ValueError("send needs `to`, unless the Sender was made with `listen`")
        return self._begin(self._send, request, slot)

    @locked
    def keep(self, id: str, seconds: float) -> None:
        """Keep a send alive, and also the receivers that wait for one which has not begun."""
        with self._driver as machine:
            machine.keep(id, seconds)

    def claimed(self, id: str) -> bool:
        """Whether a receiver has asked for a send, or may be one that asks late."""
        self.poll()
        with self.reactor:
            return self._machine.claimed(id)

    def _send(self, request: SendRequest, completion: Latch, slot: Slot | None) -> Transfer:
        assert isinstance(completion, Completion)
        self._handles.check_id(request.id)
        if self._failure:
            return self._refuse(request, completion, _core.ProgressSlot())
        with self._driver as machine:
            # A write names blocks of the very process that was joined.
            bypass = request.layer is None
            peers, error = self._dialed.peers(request.to, request.timeout, bypass=bypass)
            own = _core.ProgressSlot() if slot else self.progress.open(request.upto)
            try:
                transfer = self._handles.add(self, request, completion, own)
            except ValueError:
                self.progress.close(own)
                raise
            self._wake_in(request.timeout)
            slot = slot or Slot(own.slot, own.generation)
            machine.send(request, completion.ending, slot, peers, error)
        return transfer

    def _extend(self, request: SendRequest) -> None:
        with self._driver:
            if state := self._state_of(request.id):
                self._handshake.extend(state, request.tables, request.upto)

    def _set_payload(self, id: str, payload: bytes) -> None:
        with self._driver:
            if state := self._state_of(id):
                self._handshake.set_payload(state, payload)
