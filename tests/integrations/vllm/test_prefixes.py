"""Real engines with `share_prefixes` compute a prefix once, and answer as one engine does."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.vllm_rig.requests import (
    Counts,
    about,
    alone,
    ask,
    close_to,
    completion,
    tokens,
    turn,
)
from tests.vllm_rig.servers import (
    BY_TOKEN,
    Engine,
    Router,
    beside,
    serving,
    tiny,
    wait_until,
)
from tests.vllm_rig.sharing import (
    NEW_WORDS,
    assert_chat_is_computed_once,
    linked,
    replicas,
    sharing,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_two_prefills_behind_the_router_fetch_each_turn_from_their_decode():
    engines = [sharing(role) for role in ("kv_producer", "kv_producer", "kv_consumer")]
    with serving(*engines) as (*prefills, decode):
        with Router(prefills, decode, "--policy", "round_robin") as router:
            router.wait()
            for _ in prefills:  # a decode links with a prefill at their first request
                ask(router, completion(40))
            decode.wait_for_peers(2)
            counts = Counts(decode)
            assert_chat_is_computed_once([router], prefills, prefills[0], block=32)
        assert counts.computed == 5
        for prefill in prefills:
            wait_until(lambda: prefill.lookups("fetched") == 2, "its fetches show")  # noqa: B023

        # A request that no router has split is looked up too, here at a decode.
        ask(prefills[1], body := completion(200))
        counts = Counts(decode)
        assert ask(decode, body) == alone(prefills[1], body)
        assert (counts.loaded, counts.computed) == (192, 8)
        for engine in engines:
            engine.wait_until_empty()


def test_replicas_take_turns_in_a_chat_beside_a_store(tmp_path_factory):
    def replica(place, **options):
        settings = {"shared_storage_path": str(tmp_path_factory.mktemp("store"))}
        store = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": settings}
        return sharing("kv_both", *BY_TOKEN, wrap=partial(beside, store, place), **options)

    # This store ignores the cache salt, so the reference is a server that has none.
    first, last = replicas(partial(replica, "first"), partial(replica, "last"))
    with serving(first, last, Engine(tiny("dense"), "kv_both", *BY_TOKEN)) as (*engines, plain):
        first.wait_for_peers(1)
        assert_chat_is_computed_once(engines, engines, plain, block=32)
        wait_until(lambda: first.lookups("fetched") + last.lookups("fetched") == 4, "it shows")


@pytest.mark.parametrize(
    ("model", "backend"), [("qwen3_next", "FLASHINFER"), ("gemma4", "TRITON_ATTN")]
)
def test_states_and_windows_come_from_where_the_holder_itself_could_resume(model, backend):
    flags = "kv_both", "--attention-backend", backend, "--enable-prefix-caching"
    with linked(replicas(*[partial(sharing, *flags, model=model)] * 2)) as engines:
        prompt = tokens(300)
        for holder, fetcher in (engines, engines[::-1], engines):
            _, answered = turn(holder, completion(prompt + tokens(200), max_tokens=40))
            body = completion(prompt := answered + tokens(NEW_WORDS))
            own, counts = Counts(holder), Counts(fetcher)
            logprobs = ask(fetcher, body)
            had = counts.hit + counts.loaded
            assert counts.loaded
            assert logprobs == alone(fetcher, body)
            ask(holder, body | {"prompt": answered + tokens(5)})
            assert had == own.hit
            prompt = prompt[:250]
        for engine in engines:
            engine.wait_until_empty()


def test_images_are_shared_by_their_content_and_never_by_a_clients_name():
    with linked(
        replicas(*[partial(sharing, "kv_both", "--trust-request-mm-kwargs", model="vision")] * 2)
    ) as (holder, fetcher):
        text = " ".join(f"w{token}" for token in tokens(100))
        red, blue = partial(about, (200, 0, 0), text), partial(about, (0, 0, 200), text)
        ask(holder, red())
        ask(holder, red(uuid="cat"))
        # With any option of the processor, vLLM's hash of a client's name looks like a content's.
        options = {"mm_processor_kwargs": {"do_convert_rgb": True}}
        ask(holder, red(uuid="dog") | options)
        others = blue(), blue(uuid="cat"), blue(uuid="dog") | options
        for body, shared in (*((each, False) for each in others), (red(), True)):
            counts = Counts(fetcher)
            assert ask(fetcher, body) == alone(fetcher, body)
            assert counts.loaded > 128 if shared else counts.loaded == 0


def test_500_requests_are_right_while_holders_evict_freeze_die_and_restart():
    """Each pool has room for 6 of the 16 prompts. Two servers get them; the third is abused."""
    small = (
        "--num-gpu-blocks-override",
        32,
        "--max-model-len",
        256,
        "--max-num-batched-tokens",
        512,
    )
    slow = "--scheduler-cls", "tests.vllm_rig.schedulers.Slow"  # these go by their own rates
    engines = replicas(*[partial(sharing, "kv_both", *small, *slow, prefix_timeout=1)] * 3)
    with linked(engines) as (*steady, victim):
        bodies = [completion(140, max_tokens=2) for _ in range(16)]
        expected = [alone(steady[0], body) for body in bodies]
        done, lock = [], threading.Lock()

        def client(seed):
            dice = random.Random(seed)
            while len(done) < 500 or not abuse.done():
                index = dice.randrange(len(bodies))
                assert ask(dice.choice(steady), bodies[index]) == expected[index]
                with lock:
                    done.append(index)

        def hold_some(round):
            """It answers rightly too, also from what it has fetched after a restart."""
            for index in range(4 * round, 4 * round + 4):
                assert ask(victim, bodies[index]) == expected[index]

        def after(count):
            goal = len(done) + count
            wait_until(lambda: len(done) >= goal, "requests go on", 300)

        def mistreat():
            for round in range(2):
                hold_some(2 * round)
                os.killpg(victim.pid, signal.SIGSTOP)
                after(40)
                os.killpg(victim.pid, signal.SIGCONT)
                after(20)
                hold_some(2 * round + 1)
                victim.kill()
                after(20)
                if not round:
                    victim.start().wait().wait_for_peers(2)

        with ThreadPoolExecutor(4) as pool:
            abuse = pool.submit(mistreat)
            for future in [abuse, *(pool.submit(client, seed) for seed in range(3))]:
                future.result()
        for engine in steady:
            engine.wait_for_peers(1)
            engine.wait_until_empty()
            wait_until(lambda: not engine.metric("kvxfer_prefix_pinned_tokens"), "none is pinned")  # noqa: B023
        outcomes = "fetched", "refused", "failed", "holder_unusable", "computing_quicker"
        counts = {name: sum(engine.lookups(name) for engine in steady) for name in outcomes}
        print(len(done), "requests:", counts)
        assert counts["fetched"] and counts["failed"] + counts["holder_unusable"], counts


def test_pipeline_stages_and_data_parallel_ranks_share_too():
    ranks = sharing("kv_both", "--data-parallel-size", 2, "--api-server-count", 1, prefix_port=8901)
    staged = sharing("kv_both", "-pp", 2, prefix_peers=["127.0.0.1:8901", "127.0.0.1:8902"])
    with serving(ranks, staged):
        staged.wait_for_peers(2)
        for holder, fetcher in ((ranks, staged), (staged, ranks)) * 2:
            expected, counts = ask(holder, body := completion(100)), Counts(fetcher)
            assert ask(fetcher, body) == close_to(expected) and counts.loaded == 96
            holder.wait_until_empty()
