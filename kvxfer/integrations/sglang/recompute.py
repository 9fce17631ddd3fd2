"""Asks prefill for a request's cache again, after decode has retracted the request for a pause."""

import http.client
import json
import threading
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from sglang.srt.runtime_context import get_parallel

from kvxfer import TransferError
from kvxfer.control.address import parse_address
from kvxfer.errors import printable
from kvxfer.integrations.common.bootstrap import Engine
from kvxfer.integrations.sglang.decode import DecodeRank
from kvxfer.integrations.sglang.prefill import HTTP
from kvxfer.integrations.sglang.receiver import Receiver


def ask_prefill(rank: DecodeRank, receiver: Receiver, body: dict[str, Any]) -> None:
    """Every rank calls it, and the first asks. The cache then comes as any other does."""
    parallel = get_parallel()
    if parallel.attn_tp_rank == parallel.pp_rank == 0:
        args = rank.directory.find(*receiver.prefill, HTTP), receiver, body, rank.settings.timeout
        threading.Thread(target=_post, args=args, name="kvxfer-recompute", daemon=True).start()


def _post(server: Future[Engine], receiver: Receiver, body: Any, timeout: float) -> None:
    try:
        place = parse_address(server.result().workers[0])
        with closing(http.client.HTTPConnection(*place, timeout=timeout)) as connection:
            connection.connect()
            connection.sock.settimeout(
                None
            )  # prefill answers when it is done, however long it queues
            connection.request(
                "POST", "/generate", json.dumps(body), {"Content-Type": "application/json"}
            )
            if (status := connection.getresponse().status) != http.client.OK:
                raise ValueError(f"it answered with status {status}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        receiver.fail(
            TransferError("peer_lost", f"prefill did not compute it again: {printable(error)}")
        )
