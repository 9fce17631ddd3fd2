"""A caller's arguments become a request here, or a ValueError that names the wrong one."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kvxfer.cache.memory import Placement
from kvxfer.control.address import parse_address
from kvxfer.plan.tables import Blocks, read_tables, used_entries
from kvxfer.protocol.messages import Tag, check_tag
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.util import checks
from kvxfer.util.limits import MAX_PEERS, MAX_PRIORITY, MAX_TABLE_ENTRIES, MAX_TOKENS, MIN_PRIORITY

Addresses = str | Sequence[str] | None


def send_request(
    pool: Placement,
    id: str,
    to: Addresses,
    blocks: Blocks | None,
    num_tokens: int | None,
    timeout: float,
    tag: Tag = None,
    upto: int | None = None,
    has_payload: bool = False,
    priority: int = 0,
) -> SendRequest:
    id, num_tokens = checks.transfer_id(id), _read_num_tokens(pool, num_tokens)
    upto = num_tokens if upto is None else checks.integer("upto", upto, 1, num_tokens)
    timeout = checks.seconds("timeout", timeout)
    tag, has_payload = check_tag(tag), checks.flag("has_payload", has_payload)
    priority = checks.integer("priority", priority, MIN_PRIORITY, MAX_PRIORITY)
    addresses, tables = read_addresses("to", to), read_tables(pool, blocks, num_tokens, 0, upto)
    return SendRequest(id, addresses, tables, num_tokens, timeout, tag, upto, has_payload, priority)


def expect_request(
    pool: Placement,
    id: str,
    blocks: Blocks,
    num_tokens: int,
    skip_tokens: int,
    timeout: float,
    tag: Tag,
    source: Addresses,
    priority: int = 0,
) -> ExpectRequest:
    id, num_tokens = checks.transfer_id(id), _read_num_tokens(pool, num_tokens)
    skip = checks.integer("skip_tokens", skip_tokens, 0, num_tokens)
    timeout = checks.seconds("timeout", timeout)
    tag, addresses = check_tag(tag), read_addresses("source", source)
    priority = checks.integer("priority", priority, MIN_PRIORITY, MAX_PRIORITY)
    for group in pool.spec.held_groups if 0 < skip < num_tokens else ():
        held = group.context.held(skip)
        if group.opaque and not group.state and held % group.block_size:
            own = f", of which this rank holds {held}" if held != skip else ""
            raise ValueError(
                f"skip_tokens must be whole blocks of {group.block_size} in the layout "
                f"{group.layout!r}, not {skip}{own}"
            )
    tables = read_tables(pool, blocks, num_tokens, skip, num_tokens)
    return ExpectRequest(id, tables, num_tokens, skip, timeout, tag, addresses, priority)


def next_chunk(pool: Placement, last: SendRequest, blocks: Blocks, upto: int) -> SendRequest:
    """Return a send's request as `extend` leaves it."""
    if last.upto == last.num_tokens:
        raise ValueError(f"transfer {last.id!r} covers all its {last.num_tokens} tokens already")
    upto = checks.integer("upto", upto, last.upto + 1, last.num_tokens)
    tables = read_tables(pool, blocks, last.num_tokens, 0, upto)
    for group in pool.spec.held_groups:
        used = used_entries(group, last.num_tokens, 0, last.upto)
        if not np.array_equal(last.tables[group.name][used], tables[group.name][used]):
            raise ValueError(f"blocks changes entries of {last.id!r} that were given before")
    return last._replace(tables=tables, upto=upto)


def read_addresses(name: str, given: Addresses) -> list[str]:
    if given is None:
        return []
    if type(given) is str and _port_of(given):
        return [given]
    listed: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
    if not listed:
        raise ValueError(f"{name} lists no address")
    for address in listed:
        if not (_port_of(address) if isinstance(address, str) else parse_address(address)):
            raise ValueError(f"{name} cannot have port 0, as in {address!r}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{name} lists an address twice: {listed}")
    return listed


def _read_num_tokens(pool: Placement, given: Any) -> int:
    count, groups = checks.integer("num_tokens", given, 1, MAX_TOKENS), pool.spec.held_groups
    if count * len(groups) > MAX_TABLE_ENTRIES:
        entries = sum(group.entries(count) for group in groups)
        if entries > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"num_tokens={count} needs {entries} entries in the groups' block tables, but a "
                f"request may have {MAX_TABLE_ENTRIES}: use larger blocks"
            )
    return count


@lru_cache(MAX_PEERS)
def _port_of(address: str) -> int:
    return parse_address(address)[1]
