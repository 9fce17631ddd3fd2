"""The local endpoint that receives."""

from collections.abc import Callable, Sequence

from kvxfer.cache.kvcache import KVCache
from kvxfer.control.reactor import locked
from kvxfer.endpoint.completion import Completion
from kvxfer.endpoint.local import LocalEndpoint, Options
from kvxfer.endpoint.transfer import Offer, Transfer
from kvxfer.protocol.actions import Complete, Offered
from kvxfer.protocol.contents import tag_of
from kvxfer.protocol.receiving import ReceiveMachine
from kvxfer.protocol.requests import ExpectRequest
from kvxfer.util.latch import Latch


class ReceivingEndpoint(LocalEndpoint[ReceiveMachine]):
    """Two optional functions hear of each offer that is not expected.

    on_offer: is called on the callbacks' thread.
    accept: is called under it, and returns the request with which to expect the offer at once.
        A ValueError from it counts as the sender's breach of the protocol.

    `on_news` is the machine's. It is called under the lock, and must be quick.
    """

    def __init__(
        self,
        cache: KVCache,
        options: Options,
        on_offer: Callable[[Offer], object] | None = None,
        accept: Callable[[Offered], ExpectRequest] | None = None,
        on_news: Callable[[str], object] | None = None,
    ) -> None:
        super().__init__(cache, options, ReceiveMachine, sending=False)
        self._machine.on_news = on_news
        self.exact_windows: set[str] = set()
        """With `by_content`: the ids whose windows came without the earlier rows of their first
        block. The caller removes each."""
        self._on_offer, self._accept = on_offer, accept
        self._driver.handlers[Offered] = self._offered
        self._handles.reservations.share(cache.memory)
        self._start()

    def expect(self, request: ExpectRequest, gated: bool | None = None) -> Transfer:
        """If `gated`, nothing is written until `open_gate`. None lets the stream decide."""
        if not (request.source or self.address or self._accept):
            raise ValueError(
                "expect needs `source`, as no sender can dial a Duplex, or with listen=None"
            )
        return self._begin(self._expect, request, gated)

    def open_gate(self, transfer: Transfer) -> None:
        with self._driver:
            if (handle := self._handles.of(transfer)) and (state := self._state_of(transfer.id)):
                assert isinstance(handle.completion, Completion)
                self._handshake.gate_passed(state, handle.completion.ending)

    def offers(self) -> list[Offer]:
        self.poll()
        with self.reactor:
            waiting = self._machine.unexpected().items()
            return [Offer(id, identity.tokens, tag_of(identity)) for id, identity in waiting]

    @locked
    def claim(self, id: str, source: Sequence[str], seconds: float) -> None:
        """Ask for an id before `expect`. Each call keeps the senders' blocks for `seconds`."""
        with self._driver as machine:
            if self._failure:
                return
            peers, error = self._dialed.peers(source, seconds, bypass=True)
            if not error:  # which `expect` will report
                machine.claim(id, seconds, peers)

    def unoffered(self, id: str) -> bool:
        """Whether a claim stands, and no sender has begun on it."""
        self.poll()
        with self.reactor:
            admission = self._machine.live.get(id)
            return bool(admission and not self._handshake.view(admission.state).offered)

    @locked
    def postpone(self, transfer: Transfer) -> bool:
        """End a transfer that nobody has offered yet, and leave its id claimed."""
        with self._driver as machine:
            if not (self._handles.of(transfer) and machine.postpone(transfer.id)):
                return False
        self._handles.free_id(transfer.id)
        return True

    def _expect(self, request: ExpectRequest, completion: Latch, gated: bool | None) -> Transfer:
        assert isinstance(completion, Completion)
        self._handles.check_id(request.id)
        if self._failure:
            return self._refuse(request, completion)
        watcher, stream, ending = self._order.watcher, self._order.current(), completion.ending
        busy = gated is None and not watcher.idle(stream)
        with self._driver as machine:
            transfer = self._handles.add(self, request, completion)
            self._wake_in(request.timeout)
            peers, error = self._dialed.peers(request.source, request.timeout, bypass=True)
            state = machine.expect(request, ending, bool(gated or busy), peers, error)
            if busy:
                self._handshake.pass_gate_after(state, ending, watcher, stream)
        return transfer

    def _offered(self, action: Offered) -> None:
        if self._accept:
            try:
                self.expect(self._accept(action), gated=False)
            except ValueError as error:
                connection = self._context.connections[action.peer].connection
                self.reactor.soon(connection.breach, f"offer: {error!r}")
        elif self._on_offer:
            identity = action.offer.identity
            self.callbacks.put(
                (self._on_offer, Offer(action.id, identity.tokens, tag_of(identity)))
            )

    def _complete(self, action: Complete) -> None:
        if self._options.by_content and not action.error and action.result.exact_windows:
            self.exact_windows.add(action.state.id)
        super()._complete(action)
