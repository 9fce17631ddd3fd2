"""Real vLLM servers on one GPU: a holder, a fetcher, and two that share nothing."""

import json
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from kvxfer.bench.itl import experiment as itl
from kvxfer.bench.itl.decoding import decode
from kvxfer.bench.prefixes.crowd import crowds
from kvxfer.bench.prefixes.drain import Drain
from kvxfer.bench.prefixes.lookup import wait_for
from kvxfer.bench.ttft.experiment import TOKEN_IDS, require
from kvxfer.bench.ttft.router import Router
from kvxfer.bench.ttft.servers import Server, free_port
from kvxfer.bench.ttft.vllm import choose_model, vllm_server
from kvxfer.errors import SetupError
from kvxfer.util.process import Child

NEW_TOKENS, PEERS, PEER_TOKENS = 128, 16, 500_000
_GPU_SHARE = 0.88 / 4
_PAUSE_SECONDS = 0.05  # lets the last request's clean-up end


class Rig(NamedTuple):
    single: Server
    unshared: Server
    """It has the connector, without `share_prefixes`."""
    holder: Server
    fetcher: Server
    holder_address: str


class Held(NamedTuple):
    """Median milliseconds to the first token, with `NEW_TOKENS` after a prefix of `tokens`."""

    tokens: int
    computed_ms: float
    fetched_ms: float
    own_cache_ms: float
    ratio: float
    fetches: int
    """Of the timed prompts. In the others, the fetcher has found computing quicker."""


class Missed(NamedTuple):
    """Medians for a prompt that nobody holds. The last two are of differences from one engine."""

    tokens: int
    one_engine_ms: float
    connector_ms: float
    sharing_ms: float


@contextmanager
def start(transport: str, model: str | None, flags: Sequence[str], folder: Path) -> Iterator[Rig]:
    """The fetcher has `PEERS` peers: the holder, and simulated ones. Logs go to `folder`."""
    require("vllm")
    model, flags = choose_model(model, flags, folder)
    ports = {"holder": free_port(), "fetcher": free_port()}

    def server(name: str) -> Server:
        settings = {"transport": transport, "bootstrap_port": free_port()}
        if name in ports:
            peers = [f"127.0.0.1:{port}" for port in ports.values()]
            settings |= {"share_prefixes": True, "prefix_port": ports[name], "prefix_peers": peers}
        config = {
            "kv_connector": "KvxferConnector",
            "kv_connector_module_path": "kvxfer.integrations.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": settings,
        }
        connector = ("--kv-transfer-config", json.dumps(config)) if name != "single" else ()
        log = folder / f"{name}.log"
        return stack.enter_context(vllm_server(model, [*flags, *connector], _GPU_SHARE, log, {}))

    with ExitStack() as stack:
        servers = [server(name) for name in ("single", "unshared", *ports)]
        single, unshared, holder, fetcher = (each.wait() for each in servers)
        rig = Rig(single, unshared, holder, fetcher, f"127.0.0.1:{ports['holder']}")
        stack.enter_context(crowds(PEERS - 1, PEER_TOKENS, f"127.0.0.1:{ports['fetcher']}"))
        wait_for(lambda: fetcher.metric("kvxfer_prefix_peers") == PEERS, "the peers did not link")
        yield rig


def time_held(rig: Rig, tokens: int, runs: int) -> Held:
    """Each run has a new prefix. The first is not counted, as the workers connect in it."""
    times, fetches = [], []
    for _ in range(1 + runs):
        prefix, loaded = _prompt(tokens), rig.fetcher.prompt_tokens("external_kv_transfer")
        _time(rig.holder, prefix + _prompt(1))
        servers = rig.single, rig.fetcher, rig.holder
        times.append([_time(server, prefix + _prompt(NEW_TOKENS)) for server in servers])
        fetches.append(rig.fetcher.prompt_tokens("external_kv_transfer") > loaded)
    if not fetches[0] and not rig.fetcher.metric("kvxfer_prefix_tokens_total"):
        raise SetupError(f"no prefix was fetched: see {rig.fetcher.log.name}")
    computed, fetched, own = map(statistics.median, zip(*times[1:], strict=True))
    return Held(tokens, computed, fetched, own, fetched / computed, sum(fetches[1:]))


def time_missed(rig: Rig, tokens: int, runs: int) -> Missed:
    """The servers get each prompt in a random order."""
    rows, servers = [], [rig.single, rig.unshared, rig.fetcher]
    for _ in range(1 + runs):
        prompt = _prompt(tokens)
        taken = {each: _time(each, prompt) for each in random.sample(servers, len(servers))}
        alone = taken[rig.single]
        rows.append((alone, taken[rig.unshared] - alone, taken[rig.fetcher] - alone))
    return Missed(tokens, *map(statistics.median, zip(*rows[1:], strict=True)))


def time_holder(rig: Rig, tokens: int, runs: int) -> list[itl.Row]:
    """It decodes in turns undisturbed, and while it serves a prefix without a pause."""
    _time(rig.holder, (prefix := _prompt(tokens)) + _prompt(1))
    undisturbed, serving, nbytes = [], [], 0.0
    with closing(Child("the fetching peer", Drain)) as drain:
        drain.call("open", rig.holder_address, prefix)
        decode(rig.holder)
        for _ in range(runs):
            undisturbed.append(decode(rig.holder))
            drain.call("play")
            serving.append(arrivals := decode(rig.holder))
            nbytes += itl.bytes_between(arrivals[0].time, arrivals[-1].time, drain.call("pause"))
    return [itl.summarize("undisturbed", undisturbed, 0), itl.summarize("serving", serving, nbytes)]


def _prompt(tokens: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=tokens)


def _time(server: Server, prompt: list[int]) -> float:
    time.sleep(_PAUSE_SECONDS)
    return 1e3 * Router(server).time(prompt).first_token
