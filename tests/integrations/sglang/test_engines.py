"""Real servers behind the real router, with overlap scheduling and a prefix cache on both sides."""

import re

import pytest

from kvxfer.bench.ttft.servers import answer as answer_of
from kvxfer.bench.ttft.servers import read
from tests.integrations.sglang.trio import overlapped
from tests.sglang_rig.requests import (
    alone,
    answer,
    close_to,
    details,
    generation,
    paired,
    send,
    tokens,
    uncached,
)
from tests.sglang_rig.servers import serving, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.sglang, pytest.mark.timeout(900)]
LAYER_BYTES = 2 * 4 * 16 * 4  # of one token
TOKEN_BYTES = 4 * LAYER_BYTES


@pytest.fixture(scope="module")
def servers():
    with serving(*(trio := overlapped())):
        yield trio


@pytest.fixture(autouse=True)
def nothing_stays_held(servers):
    yield
    servers.end_empty()


class Bytes:
    """What decode has received since this was made. Metrics lag by a moment."""

    def __init__(self, servers):
        self._decode, self._before = servers.decode, servers.decode.received_bytes()

    def reach(self, count):
        def since():
            return self._decode.metric("kvxfer_bytes_total") - self._before

        wait_until(lambda: since() >= count, f"{count} bytes have come")
        assert since() == count


def test_every_kind_of_request_gives_one_engines_log_probabilities(servers):
    servers.agree_on_every_kind()


def test_blank_pages_would_show(servers):
    servers.differ_when_blanked("pages")


def test_a_stream_and_the_first_tokens_alternatives_are_the_same_too(servers):
    servers.agree(generation(200, stream=True))
    body = generation(50, top_logprobs_num=5)
    ours, theirs = (
        [
            x
            for top in details(send(s, body))["output_top_logprobs"]
            for each in top
            for x in each[:2]
        ]
        for s in (servers.router, servers.single)
    )
    assert len(ours) == 6 * 5 * 2 and ours == close_to(theirs)


def test_a_chat(servers):
    body = {"model": "any", "messages": [{"role": "user", "content": "w5 w6 w7 " * 30}]}
    body |= {"temperature": 0, "max_tokens": 5}
    ours, theirs = (
        [
            each["message"]
            for each in answer_of(server.open("POST", "/v1/chat/completions", body))["choices"]
        ]
        for server in (servers.router, servers.single)
    )
    assert ours[0]["content"] and ours == theirs


def test_what_decode_has_cached_does_not_move(servers):
    counted, known = Bytes(servers), tokens(200)
    servers.agree(generation(known))
    counted.reach(200 * TOKEN_BYTES)
    servers.agree(generation(known + tokens(30)))
    counted.reach(230 * TOKEN_BYTES)


def test_a_chunk_leaves_before_the_next_is_computed(servers):
    counted = Bytes(servers)
    with servers.prefill.stalled():
        waiting = send(servers.router, body := generation(300))
        counted.reach(128 * TOKEN_BYTES)
    assert answer(waiting) == alone(servers.single, body)


def test_a_layer_leaves_while_later_ones_are_computed(servers):
    counted = Bytes(servers)
    with servers.prefill.stalled(layer=3):
        waiting = send(servers.router, body := generation(100))
        counted.reach(2 * 99 * LAYER_BYTES)  # but for the last page
    assert answer(waiting) == alone(servers.single, body)


def test_pages_that_prefill_exchanges_for_cached_ones_are_sent_again(servers):
    """Requests of one batch each compute what they share, and then keep only one copy of it."""
    single, prefill, decode, router = servers
    before, shared = decode.transfers(outcome="cancelled"), tokens(20)
    bodies = [generation(shared + tokens(5)) for _ in range(3)]
    with prefill.stalled():
        first = send(router, generation(129))
        prefill.wait_until_stalled()
        waiting = [send(router, body) for body in bodies]
        wait_until(lambda: prefill.held()["aux_rows"] == 4, "all wait to be computed")
    details(first)
    assert [x for each in waiting for x in answer(each)] == alone(single, *bodies)
    wait_until(lambda: decode.transfers(outcome="cancelled") == before + 2, "two were sent again")


def test_a_request_may_reach_either_server_first(servers):
    single, prefill, decode, _ = servers
    for order in ((prefill, decode), (decode, prefill)):
        body = paired(generation(40), prefill)
        calls = {order[0]: send(order[0], body)}
        wait_until(order[0].held, "the first has it")
        calls[order[1]] = send(order[1], body)
        assert answer(calls[decode]) == alone(single, body) and details(calls[prefill])


@pytest.mark.parametrize("change", [lambda ids: [*ids[:20], 5, *ids[21:]], lambda ids: ids[:-1]])
def test_another_prompt_in_the_same_room_is_refused(servers, change):
    _, prefill, decode, _ = servers
    body = paired(generation(40), prefill)
    prefilling = send(prefill, body)
    status, text = read(send(decode, body | {"input_ids": change(body["input_ids"])}))
    assert status == 500 and "mismatch" in text and "prompt, by content" in text
    assert read(prefilling)[0] == 500


def test_a_room_serves_once(servers):
    _, prefill, decode, _ = servers
    body = paired(generation(40), prefill)
    for again in (False, True):
        calls = [send(each, uncached(body)) for each in (prefill, decode)]
        for status, text in map(read, calls):
            assert (status, "was used before" in text) == ((500, True) if again else (200, False))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"bootstrap_host": "192.0.2.1"}, "may not dial 192.0.2.1"),
        ({"bootstrap_host": "a\nb"}, r"may not dial a\\nb"),
        ({"bootstrap_port": 1}, "prefill at 127.0.0.1:1"),
        ({"bootstrap_port": 70000}, "prefill at 127.0.0.1:70000"),
        ({"bootstrap_port": None}, "prefill at 127.0.0.1"),
        ({"bootstrap_room": 0}, "must not be 0"),
        ({"disagg_prefill_dp_rank": 3}, "no engine kvxfer-dp3"),
    ],
)
def test_a_bad_field_fails_its_request_at_once(servers, fields, words):
    status, text = read(send(servers.decode, paired(generation(9), servers.prefill) | fields))
    assert status in (400, 500) and words in text


def test_health_checks_need_no_peer(servers):
    for engine in (servers.prefill, servers.decode):
        assert engine.call("GET", "/health_generate")[0] == 200


def test_each_metric_is_served_once_and_the_log_has_sglangs_form(servers):
    servers.agree(generation(5))
    for engine, direction in ((servers.prefill, "sent"), (servers.decode, "received")):
        wait_until(
            lambda e=engine, d=direction: e.transfers(direction=d, outcome="ok"), "it counts"
        )
        lines = engine.call("GET", "/metrics")[1].splitlines()
        ours = [line for line in lines if line.startswith("kvxfer_")]
        assert all('worker="0"' in line for line in ours)
        assert engine.metric("kvxfer_peers", direction=direction) == 1
        assert engine.metric("kvxfer_transfer_seconds_count") and engine.metric(
            "sglang:prompt_tokens_total"
        )
        (line,) = engine.said("passed a test copy")
        assert re.match(r"\[[\d-]+ [\d:]+.*\] shm with ", line)
