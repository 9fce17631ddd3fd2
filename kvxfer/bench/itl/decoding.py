"""A batch of requests that generate together, timed at the client."""

import json
import random
import time
from contextlib import closing
from typing import NamedTuple

from kvxfer.bench.ttft.experiment import TOKEN_IDS
from kvxfer.bench.ttft.servers import Server
from kvxfer.errors import SetupError

BATCH = 8
PROMPT_TOKENS, NEW_TOKENS = 512, 256


class Arrival(NamedTuple):
    """Tokens of one request reached the client at `time`, which made `tokens` so far."""

    time: float
    tokens: int


def decode(server: Server) -> list[Arrival]:
    """Return the first request's arrivals from the time in which the whole batch was generating."""
    dice = random.Random(0)
    body = {
        "prompt": [dice.choices(TOKEN_IDS, k=PROMPT_TOKENS) for _ in range(BATCH)],
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        # A server that falls behind puts several tokens into one event, so have them counted.
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    requests: list[list[Arrival]] = [[] for _ in range(BATCH)]
    with closing(server.open("POST", "/v1/completions", body)) as connection:
        response = connection.getresponse()
        if response.status != 200:
            raise SetupError(f"vLLM answered {response.status}: {response.read()[:200]!r}")
        for line in response:
            now = time.monotonic()
            event = json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else {}
            if "error" in event:
                raise SetupError(f"vLLM failed: {event['error']}")
            for choice in event.get("choices", ()):
                requests[choice["index"]].append(Arrival(now, event["usage"]["completion_tokens"]))
    return while_all_ran(requests)


def while_all_ran(requests: list[list[Arrival]]) -> list[Arrival]:
    """Leave out the steps that had a prompt to compute, or a smaller batch."""
    kept = []
    if all(requests):
        start, end = max(r[0].time for r in requests), min(r[-1].time for r in requests)
        kept = [arrival for arrival in requests[0] if start <= arrival.time <= end]
    if len(kept) < 2:
        raise SetupError(f"vLLM did not run {BATCH} requests together")
    return kept
