"""`RDMACommunicator`: the original's arguments and return codes, around unreserved writes."""

import logging
import socket
import threading
import weakref
from numbers import Integral
from typing import Any

from kvxfer.cache.kvcache import KVCache
from kvxfer.cache.spec import PARTS
from kvxfer.control.address import format_address, parse_address
from kvxfer.endpoint.interface import Endpoint
from kvxfer.errors import TransferError, printable
from kvxfer.integrations.fastdeploy import environment, pool
from kvxfer.integrations.fastdeploy.writes import Writer, open_decode
from kvxfer.util import checks

log = logging.getLogger("kvxfer.fastdeploy")
_CONNECT_FAILED, _WRITE_FAILED = 2, -1


class RDMACommunicator:
    """Writes blocks of a prefill's cache straight into a decode's. Thread-safe.

    `"decode"` listens on `port`; `"prefill"` and `"mixed"` ignore it. Pointers are one for each
    layer, all to host memory or all to one GPU's, and must stay valid until this object is gone.
    No value pointers means MLA. `gpu_idx` picks one of KVCACHE_RDMA_NICS. With nine positional
    arguments, the last two may be the TP size and index, as older callers pass them.

    Raises RuntimeError for a bad argument or variable, and for what this host lacks.
    """

    def __init__(
        self,
        splitwise_role: str,
        gpu_idx: int,
        port: str,
        key_cache_ptrs: Any,
        value_cache_ptrs: Any,
        block_number: int,
        block_bytes: int,
        key_scale_ptrs: Any = (),
        value_scale_ptrs: Any = (),
        scale_block_bytes: int = 0,
        prefill_tp_size: int = 1,
        prefill_tp_idx: int = 0,
    ) -> None:
        if isinstance(key_scale_ptrs, Integral) and isinstance(value_scale_ptrs, Integral):
            prefill_tp_size, prefill_tp_idx = int(key_scale_ptrs), int(value_scale_ptrs)
            key_scale_ptrs = value_scale_ptrs = ()
        pointers = key_cache_ptrs, value_cache_ptrs, key_scale_ptrs, value_scale_ptrs
        try:
            checks.choice("splitwise_role", splitwise_role, ("prefill", "decode", "mixed"))
            if environment.read("KVCACHE_DEBUG", environment.truth, False):
                _log_everything()
            self._timeout = environment.read("KVXFER_TIMEOUT", environment.seconds, 30.0)
            self._patience = environment.read("KVXFER_CONNECT_TIMEOUT", environment.seconds, 30.0)
            options = environment.endpoint_options(checks.integer("gpu_idx", gpu_idx, 0))
            sizes = block_number, block_bytes, scale_block_bytes
            by_part = dict(zip(PARTS, pointers, strict=True))
            cache = KVCache(pool.describe(by_part, *sizes, prefill_tp_size, prefill_tp_idx))
            self._writer = None if splitwise_role == "decode" else Writer(cache, **options)
            self._endpoint: Endpoint = (
                self._writer.endpoint
                if self._writer
                else open_decode(cache, listen=_listen_address(port), **options)
            )
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        self._transport = options["transport"]
        weakref.finalize(self, _close, self._endpoint)
        if self._endpoint.address:
            log.info("decode listens on %s", self._endpoint.address)

    def connect(self, dst_ip: str, dst_port: str, dst_tp_size: int = 0) -> int:
        """Connect to a decode, unless connected. Returns 0, or logs why not and returns 2.

        `dst_tp_size` must divide `prefill_tp_size`; 0 means that they are equal.
        """
        address = _address(dst_ip, dst_port)
        try:
            writer = self._prefill()
            size = writer.endpoint.pool.spec.tp_size
            ranks, rest = divmod(size, checks.integer("dst_tp_size", dst_tp_size, 0) or size)
            if rest:
                raise ValueError(f"dst_tp_size={dst_tp_size} must divide prefill_tp_size={size}")
            if new := not writer.joined(address):
                # An endpoint would keep dialing, and the caller's one sending thread must not wait.
                socket.create_connection(parse_address(address), self._patience).close()
            about = writer.join(address, ranks, self._patience)
        except (ValueError, OSError, TransferError) as error:
            log.error("cannot connect to %s: %s", printable(address), error)
            return _CONNECT_FAILED
        if new and about["transport"] == "tcp" and self._transport == "auto":
            log.warning("writes to %s go over tcp: %s", address, about["why"])
        return 0

    def is_connected(self, dst_ip: str, dst_port: str) -> bool:
        """False from when decode has ended or gone silent, until the next `connect`."""
        return bool(self._writer and self._writer.joined(_address(dst_ip, dst_port)))

    def write_cache(
        self,
        dst_ip: str,
        dst_port: str,
        local_block_ids: Any,
        remote_block_ids: Any,
        layer_idx: int,
    ) -> int:
        """Block until decode has K, V and scales of these blocks of a layer, and return 0.

        Or log why not, and return -1; the remote blocks then hold nothing of value.
        """
        address = _address(dst_ip, dst_port)
        try:
            local = pool.integers("local_block_ids", local_block_ids)
            remote = pool.integers("remote_block_ids", remote_block_ids)
            self._prefill().write(address, local, remote, layer_idx, self._timeout)
        except (ValueError, TransferError) as error:
            log.error("cannot write to %s: %s", printable(address), error)
            return _WRITE_FAILED
        return 0

    def _prefill(self) -> Writer:
        if not self._writer:
            raise ValueError("this communicator's splitwise_role is 'decode'")
        return self._writer


def _address(host: object, port: object) -> str:
    return format_address(str(host).strip("[]"), port)  # type: ignore[arg-type]


def _listen_address(port: str) -> str:
    return _address(environment.listen_host(), environment.listen_port(port))


def _close(endpoint: Endpoint) -> None:
    # The cycle collector may run on a thread of ours, which closing waits for.
    if threading.current_thread().name.startswith("kvxfer"):
        threading.Thread(target=endpoint.close).start()
    else:
        endpoint.close()


def _log_everything() -> None:
    ours = logging.getLogger("kvxfer")
    ours.setLevel(logging.DEBUG)
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())
