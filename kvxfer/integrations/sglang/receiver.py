"""One request at one decode rank."""

import hashlib
import logging
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from kvxfer import Transfer, TransferError
from kvxfer.endpoint.arguments import expect_request
from kvxfer.integrations.common import bootstrap
from kvxfer.integrations.common.bootstrap import Engine
from kvxfer.integrations.sglang.decode import DecodeRank
from kvxfer.integrations.sglang.layout import Pages
from kvxfer.integrations.sglang.rank import ABORTED, ELSEWHERE, TAG, failure, transfer_ids
from kvxfer.protocol.requests import ExpectRequest

log = logging.getLogger(__name__)


class Receiver:
    """Has the calls of SGLang's BaseKVReceiver. `poll` ends it only once its pages are safe."""

    conclude_state = None
    require_staging = abort_notified = supports_host_destination = False

    def __init__(self, mgr: Any, bootstrap_room: int, **_: object) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._rank: DecodeRank = mgr.rank
        self._error: TransferError | None = None
        self._request: ExpectRequest | None = None
        self._transfer: Transfer | None = None
        self._claimed = self._arrived = False

    def begin(self, req: Any, again: bool) -> None:
        """again: SGLang has dropped the request's cache, and prefill is to compute it anew."""
        rank, self._req = self._rank, req
        if again:  # a transfer's id serves once. Every rank comes to the same new one.
            fresh = hashlib.sha256(str(req.bootstrap_room).encode()).digest()
            self.bootstrap_room = req.bootstrap_room = int.from_bytes(fresh[:8]) >> 1
        room, named = self.bootstrap_room, req.disagg_prefill_dp_rank
        self._ids = transfer_ids(room)
        self.prefill = req.bootstrap_host, req.bootstrap_port
        engine = room if named is None else bootstrap.engine_id(named)
        self._find = partial(rank.directory.find, *self.prefill, engine)
        self._listed = self._listed_now = self._find()
        tokens = req.origin_input_ids + req.output_ids[:-1]
        self._num_tokens, self._priority = len(tokens), rank.priority(req)
        self._contents = rank.describe(req, tokens)
        self._error = rank.add(room, self)
        if not room:  # by which SGLang means that the first token has not come
            self.fail(TransferError("rejected", "a bootstrap_room must not be 0"))

    # SGLang's calls.

    def init(self, prefill_dp_rank: int) -> None:
        """`begin` has worked out the rank."""

    def send_metadata(
        self, kv_indices: Pages, aux_index: int, state_indices: Any, decode_prefix_len: int = 0
    ) -> None:
        if self._error:
            return
        rank, count, skip, self._row = self._rank, self._num_tokens, decode_prefix_len, aux_index
        try:
            if skip == count and rank.layout.has_state:
                raise ValueError("a state cannot be moved to a request that is cached whole")
            blocks = rank.layout.blocks(count, kv_indices, state_indices or ())
            rest = rank.settings.timeout, TAG, self._listed.result().workers, self._priority
            self._request = expect_request(rank.endpoint.pool, "-", blocks, count, skip, *rest)
            self._expect(self._ids[0])
        except ValueError as error:
            self.fail(TransferError("internal", f"cannot receive: {error}"))

    def poll(self) -> int:
        self._rank.renew()
        if self._transfer and self._transfer.done and not (self._error or self._arrived):
            self._settle(self._transfer)
        elif self._listed.done() and (error := self._listed.exception()):
            self.fail(TransferError("peer_lost", str(error)))
        if self._error:
            return int(KVPoll.Failed if self._is_safe else KVPoll.Transferring)
        if self._transfer:
            return int(KVPoll.Success if self._arrived else KVPoll.Transferring)
        return int(KVPoll.WaitingForInput if self._listed.done() else KVPoll.Bootstrapping)

    def abort(self) -> None:
        self.fail(TransferError("rejected", ABORTED))

    def failure_exception(self) -> None:
        raise failure(self.bootstrap_room, self._error)

    def clear(self) -> None:
        if not self._arrived:
            self.abort()
        elif self._claimed:
            self._reject("decode has the cache")
        if self._transfer and not self._is_safe:
            log.warning("SGLang frees pages that are not fenced yet, so its scheduler must wait")
            with suppress(TransferError):
                self._transfer.wait()
        self._rank.remove(self.bootstrap_room, self)

    # Our own.

    def admit(self, req: Any) -> None:
        """The request is getting its pages, so prefill may begin."""
        if req is self._req and not (self._error or self._transfer):
            timeout = self._rank.settings.timeout
            self._rank.endpoint.claim(self._ids[0], self._listed.result().workers, timeout)

    def fence(self) -> bool:
        """Some rank has failed. Return whether nothing can write this one's pages any more."""
        self.fail(TransferError("rejected", ELSEWHERE))
        return self._is_safe

    def fail(self, error: TransferError) -> None:
        """Any thread may call it."""
        if not self._error:
            self._error = error
            self._reject(error.message)

    def renew(self) -> None:
        """While the request waits for pages, tell prefill to wait too, and learn if it will not."""
        if self._error or self._arrived or not self._listed.done() or self._listed.exception():
            return
        self._check_prefill()
        if self._error or self._transfer:
            return
        endpoint, self._claimed = self._rank.endpoint, True
        endpoint.claim(self._ids[1], self._listed.result().workers, self._rank.settings.timeout)
        if error := endpoint.failure(self._ids[1]):
            self.fail(error)

    def weights_changed(self) -> None:
        if not (transfer := self._transfer):
            return
        if self._rank.endpoint.postpone(transfer):  # prefill has not begun
            self._expect(transfer.id)
        elif self._rank.settings.check_weights:
            self.fail(TransferError("mismatch", "decode's weights changed during the transfer"))

    @property
    def _is_safe(self) -> bool:
        return self._transfer is None or self._transfer.done

    def _check_prefill(self) -> None:
        """One that died before we had a connection would be dialed until the timeout.

        The directory asks nobody while there is a connection.
        """
        if not (found := self._listed_now).done():
            return
        if error := found.exception():
            self.fail(TransferError("peer_lost", str(error)))
        elif found.result() != self._listed.result():
            self.fail(TransferError("peer_lost", "prefill has restarted"))
        else:
            self._listed_now = self._find()

    def _expect(self, id: str) -> None:
        assert self._request is not None
        contents = {**self._rank.wanted_model(), **self._contents}
        self._transfer = self._rank.endpoint.expect(
            self._request._replace(id=id, contents=contents)
        )

    def _settle(self, transfer: Transfer) -> None:
        error, exact = transfer.error, self._rank.endpoint.exact_windows
        if transfer.id in exact:
            exact.remove(transfer.id)
            # The window's first page is only partly filled, and a later hit would read the rest.
            self._req.skip_radix_cache_insert = True
        try:
            if not error:
                self._rank.rows.write(self._row, transfer.payload)
                self._arrived = True
            elif error.reason == "cancelled" and transfer.id == self._ids[0]:
                self._expect(self._ids[1])
            else:
                self.fail(error)
        except ValueError as wrong:
            self.fail(TransferError("internal", f"cannot receive: {wrong}"))

    def _reject(self, why: str) -> None:
        if self._rank.rooms.get(self.bootstrap_room) is not self:
            return
        endpoint = self._rank.endpoint

        def tell(listed: Future[Engine]) -> None:
            for id in self._ids[self._arrived :]:
                endpoint.reject(id, why, () if listed.exception() else listed.result().workers)

        self._listed.add_done_callback(tell)
