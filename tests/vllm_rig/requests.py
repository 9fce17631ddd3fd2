"""Requests, and their answers as log-probabilities, since equal text hides a few wrong rows."""

import base64
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

from kvxfer.bench.ttft.servers import read
from tests.engine_rig.requests import close_to, tokens

_SOURCES = {"computed": "local_compute", "hit": "local_cache_hit", "loaded": "external_kv_transfer"}


def completion(prompt, **fields):
    """`prompt` may be the length of a new one."""
    prompt = tokens(prompt) if isinstance(prompt, int) else prompt
    usual = {"max_tokens": 6, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    return {"prompt": prompt, **usual, **fields}


def chat(content, **fields):
    usual = {"max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": content}], **usual, **fields}


def about(colour, text, **fields):
    """A chat about an image of one colour."""
    picture = b"P6 32 32 255\n" + bytes(colour) * 32 * 32
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(picture).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}, **fields}
    return chat([image, {"type": "text", "text": text}])


def uncached(body):
    return body | {"cache_salt": uuid.uuid4().hex}


def send(server, body):
    """Start a request. `header` in its body is its X-Request-Id."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    fields = {key: value for key, value in body.items() if key != "header"}
    return server.open("POST", path, fields, body.get("header"))


def answer(connection):
    status, text = read(connection)
    assert status == 200, text
    if not text.startswith("data:"):
        return [value for choice in json.loads(text)["choices"] for value in _logprobs(choice)]
    *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
    assert last == "[DONE]"
    return [v for event in events for c in json.loads(event)["choices"] for v in _logprobs(c)]


def ask(server, body):
    return answer(send(server, body))


def turn(server, body):
    """Return the log-probabilities, and the prompt with the answer's tokens."""
    code, text = read(send(server, body | {"return_token_ids": True}))
    assert code == 200, text
    (choice,) = json.loads(text)["choices"]
    return _logprobs(choice), body["prompt"] + choice["token_ids"]


def ask_all(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return [v for values in pool.map(lambda body: ask(server, body), bodies) for v in values]


def status(server, body):
    return read(send(server, body))[0]


def alone(server, body):
    """What a body must give: the answer of one engine, with nothing cached."""
    return close_to(ask(server, uncached(body)))


def halves(body, prefill):
    """The two requests that `vllm-router` makes of one, for tests that choose when each is sent."""
    body = body | {"header": f"___prefill_addr_P___decode_addr_D_{uuid.uuid4().hex}"}
    for_decode = {
        "do_remote_prefill": True,
        "remote_request_id": body["header"],
        "remote_engine_id": "kvxfer-dp0",
        "remote_host": "127.0.0.1",
        "remote_port": prefill.bootstrap_port,
    }
    return (
        body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}},
        body | {"kv_transfer_params": for_decode},
    )


def in_turn(prefill, decode, body):
    """Call decode once prefill has answered, and return decode's connection."""
    for_prefill, for_decode = halves(body, prefill)
    ask(prefill, for_prefill)
    return send(decode, for_decode)


def together(prefill, decode, body):
    for_prefill, for_decode = halves(body, prefill)
    decoding = send(decode, for_decode)
    ask(prefill, for_prefill)
    return decoding


def relayed(prefill, body):
    """Call prefill as llm-d, smg and Dynamo do, and return the request that they make of decode."""
    params = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
    code, text = read(send(prefill, body | params | {"max_tokens": 1}))
    assert code == 200, text
    return body | {"kv_transfer_params": json.loads(text)["kv_transfer_params"]}


def without_images(prefill, body):
    """As `relayed`, but decode gets the tokens to which prefill has expanded a chat."""
    expanded = json.loads(prefill.post("/v1/chat/completions", body | {"return_token_ids": True}))
    params = relayed(prefill, body)["kv_transfer_params"]
    return completion(expanded["prompt_token_ids"], kv_transfer_params=params)


class Counts:
    """Where an engine's prompt tokens have come from since this was made."""

    def __init__(self, engine):
        self._engine = engine
        self._before = {name: engine.prompt_tokens(source) for name, source in _SOURCES.items()}

    def __getattr__(self, name):
        return self._engine.prompt_tokens(_SOURCES[name]) - self._before[name]


def _logprobs(choice):
    scores = choice["logprobs"] or {}
    values = scores.get("token_logprobs") or [x["logprob"] for x in scores.get("content") or ()]
    return [value for value in values if value is not None]
