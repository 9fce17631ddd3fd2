"""Finds the variables that were meant for kvxfer, but that nothing reads."""

import logging
import os
import re
from collections.abc import Collection

from kvxfer.util.fields import nearest

log = logging.getLogger("kvxfer")
# Of every command and adapter, as one environment may serve several. A test keeps it complete.
_NAMES = """
    ADVERTISE BENCHMARK_ITERS BLOCKS_PER_TRANSFER BLOCK_SIZE CACHE_DTYPE CERTIFY CHECKSUM
    CHECK_WEIGHTS CHUNK_TOKENS CONFIG CONNECT_TIMEOUT COPY_AT_END DATA_PORT DECODE_BLOCK_SIZE
    DECODE_LAYOUT DECODE_TP DEVICE DRAIN_TIMEOUT DURATION GID_INDEX GPU_MEMORY GPU_PACKING_MIB
    HEAD_DIM INSECURE INTERVAL JSON KV_NUM_HEAD LAYOUT LINGER LISTEN LISTEN_HOST LOG_FORMAT
    LOG_LEVEL MAX_BLOCK_NUM MAX_NEW_TOKENS METRICS MIN_GB_PER_S MODEL MTU NICS NUM_LAYERS
    NUM_QUERIES ONCE PARTITION_KEY PATTERN PEER_TIMEOUT POOL_SIZE PREFILL_BLOCK_SIZE PREFILL_HOSTS
    PREFILL_LAYOUT PREFILL_TP PREFIX_CACHE PROMPT QUEUE_PAIRS REPORT SCALES SECRET SECRET_FILE
    SERVICE_LEVEL SOCKET SOCKET_DIR TCP_STREAMS TIMEOUT TO TP TRACE TRAFFIC_CLASS TRANSPORT
    WARMUP_ITERS WATCH WORKER_PORT
"""
KNOWN = frozenset(f"KVXFER_{name}" for name in _NAMES.split())
_SERVICE_LINK = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_warned: set[str] = set()


def given(name: str) -> str:
    """A variable's text, or "" if it is unset or Kubernetes made it for a Service."""
    text = os.environ.get(name, "")
    is_link = name.endswith("_PORT") and text.startswith(("tcp://", "udp://", "sctp://"))
    return "" if is_link or _SERVICE_LINK.fullmatch(name) else text


def warn_of_unknown(prefix: str = "KVXFER", known: Collection[str] = KNOWN) -> None:
    """Log each variable with this prefix that is not known, with the nearest name that is."""
    for name in sorted(os.environ):
        if name.upper().startswith(f"{prefix}_") and name not in known and given(name):
            warn_once(name, f"is not a variable of kvxfer, and is ignored{nearest(name, known)}")


def warn_once(name: str, text: str) -> None:
    """Log once in a process. The variable's value is left out, as it may be a secret."""
    if name not in _warned:
        _warned.add(name)
        log.warning("%s %s", name if name.isidentifier() else ascii(name), text)
