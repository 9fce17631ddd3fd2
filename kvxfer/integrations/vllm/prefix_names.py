"""The names under which a request's prefixes are shared."""

from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from kvxfer import PrefixNames
from kvxfer.integrations.vllm.prompts import data_of, hash_tensors, lacks_media
from kvxfer.util.limits import MAX_TOKENS


class Named(NamedTuple):
    request: Any
    names: PrefixNames
    limit: int
    """Longer prefixes have no name."""


def context(adapter: str | None, cache_salt: str | None) -> bytes:
    """Only the workers know an adapter's content, which each transfer compares."""
    return ascii(("vLLM", adapter, cache_salt or None)).encode()


def name_request(request: Any, lookahead: int, background: Executor) -> Future[Named] | None:
    """None for a request whose tokens do not say what it is made from, or may still change.

    It never blocks: media are hashed by another thread.
    """
    if request.prompt_embeds is not None or request.resumable or lacks_media(request):
        return None
    named_by = context(request.lora_request and request.lora_request.lora_name, request.cache_salt)
    items = [(item, data_of(item)) for item in request.mm_features]

    def finish() -> Named:
        media, limit = [], MAX_TOKENS
        for item, data in items:
            place = item.mm_position
            if data:
                # vLLM's own hash may be of a client's name for the item, which its cache believes.
                # With that too, a client that misuses a name spoils only the prompts that have it.
                about = item.modality, place.length, item.mm_hash, hash_tensors(data)
                media.append((place.offset, ascii(about).encode()))
            else:
                limit = min(limit, max(place.offset - lookahead, 0))
        return Named(request, PrefixNames(request.all_token_ids, named_by, media, lookahead), limit)

    if items:
        return background.submit(finish)
    done: Future[Named] = Future()
    done.set_result(finish())
    return done
