"""Two engines share their prefix caches: the second fetches a prompt's start from the first.

The model is that of engine.py, and the two have different block sizes. The second's next token
must equal that of an engine which computes the whole prompt.
"""

import multiprocessing
import threading
import time

from engine import LAYERS, PROMPT, Engine

import kvxfer

LONGER_PROMPT = [*PROMPT, *range(300, 320)]


def hold(peer):
    """Compute a prompt, offer its whole blocks, and serve one ask."""
    engine, blocks, news = Engine(block_size=16), [9, 2, 30, 4], threading.Event()
    engine.step(PROMPT, 0, blocks)
    names = kvxfer.PrefixNames(PROMPT).names(16, len(PROMPT), 16)
    prefix_cache = {name: blocks[: count + 1] for count, name in enumerate(names)}
    with (
        kvxfer.Duplex(engine.cache) as duplex,
        kvxfer.PrefixSharing(duplex.address, 16, peers=peer, on_news=news.set) as sharing,
    ):
        sharing.offer(prefix_cache)
        while news.wait(120):
            news.clear()
            for ask in sharing.asks():
                held = prefix_cache.get(ask.name, [])
                if ask.answer(16 * len(held)):  # an engine that evicts would pin them here
                    return serve(duplex, ask, held)


def serve(duplex, ask, blocks):
    options = {"tag": ask.name, "timeout": ask.timeout, "priority": -(2**63)}
    with duplex.send(ask.id, None, blocks, ask.num_tokens, **options) as transfer:
        for layer in range(LAYERS):
            transfer.ready(layer)
        ask.finish(error_of(transfer))


def load(duplex, fetch, blocks):
    """Return how many tokens have arrived. After any failure, the prompt is computed."""
    fetch.start(skip_tokens=0)
    options = {"tag": fetch.name, "timeout": fetch.timeout, "source": fetch.source}
    with duplex.expect(fetch.id, blocks, fetch.num_tokens, **options) as transfer:
        while not (transfer.done or fetch.hopeless):
            time.sleep(0.001)  # an engine would run a step for its other requests
    fetch.finish(transfer.error)
    return (0 if transfer.error else fetch.num_tokens), transfer.transport


def error_of(transfer):
    try:
        transfer.wait()
    except kvxfer.TransferError as error:
        return error


def fetch_and_compute():
    engine, blocks = Engine(block_size=32), [41, 7, 12]
    with (
        kvxfer.Duplex(engine.cache) as duplex,
        kvxfer.PrefixSharing(duplex.address, 32, timeout=30) as sharing,
    ):
        holder = multiprocessing.get_context("spawn").Process(target=hold, args=(sharing.address,))
        holder.start()
        # An engine looks a prompt up once. Here the holder has yet to start.
        names, last = kvxfer.PrefixNames(LONGER_PROMPT), len(LONGER_PROMPT) - 1
        while not (fetch := sharing.find(names, have=0, limit=last)):
            assert holder.is_alive()
            time.sleep(0.01)
        loaded, transport = load(duplex, fetch, blocks)
    return engine.step(LONGER_PROMPT[loaded:], loaded, blocks), loaded, transport


if __name__ == "__main__":
    token, loaded, transport = fetch_and_compute()
    assert token == Engine(block_size=16).step(LONGER_PROMPT, 0, range(5))
    print(
        f"fetched {loaded} tokens over {transport}, and got a single engine's next token: {token}"
    )
