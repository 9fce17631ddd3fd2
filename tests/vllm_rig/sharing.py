"""Engines that share prefixes, and the chat that shows it."""

import itertools
from contextlib import contextmanager

from tests.vllm_rig.requests import Counts, alone, completion, tokens, turn
from tests.vllm_rig.servers import Engine, ports, serving, tiny

FETCHING = ("--scheduler-cls", "tests.vllm_rig.schedulers.Fetching")
NEW_WORDS = 30


def sharing(role, *flags, model="dense", prefix_timeout=30, **options):
    """By default it is patient, as other tests share the cores."""
    options |= {"share_prefixes": True, "prefix_timeout": prefix_timeout}
    return Engine(tiny(model), role, *FETCHING, *flags, **options)


def replicas(*makers):
    """All have one list of peers, as in a deployment, and so each lists itself too."""
    numbers = [next(ports) for _ in makers]
    peers = [f"localhost:{port}" for port in numbers]
    return [
        make(prefix_port=port, prefix_peers=peers)
        for make, port in zip(makers, numbers, strict=True)
    ]


@contextmanager
def linked(engines):
    with serving(*engines):
        for engine in engines:
            engine.wait_for_peers(len(engines) - 1)
        yield engines


def assert_chat_is_computed_once(entries, computing, reference, block):
    """Each of five turns goes to the next of `entries`, and is computed by one of `computing`."""
    prompt = tokens(100)
    for number, entry in zip(range(5), itertools.cycle(entries)):
        body = completion(prompt := prompt + tokens(NEW_WORDS), max_tokens=24 + block // 2)
        counts = list(map(Counts, computing))
        logprobs, prompt = turn(entry, body)
        computed = [each.computed for each in counts]
        assert logprobs == alone(reference, body)
        assert not number or sum(computed) <= NEW_WORDS + 2 * block, (number, computed)
