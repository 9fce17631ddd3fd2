"""What a request's own part of a cache is made from: its tokens, embeddings and media."""

import hashlib
import secrets
from array import array
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from kvxfer.integrations.common.digests import digest
from kvxfer.integrations.vllm.params import TransferKey, asks
from kvxfer.protocol.contents import Contents


class Prompt(NamedTuple):
    tag: bytes
    """For a peer that cannot compare contents. It knows adapters and media by name."""
    contents: Contents

    @property
    def media(self) -> str | None:
        return self.contents["media"].get("data")

    def complete(self, key: TransferKey, model: Contents) -> TransferKey:
        return key._replace(tag=self.tag, contents={**model, **self.contents})


class Prompts:
    """`model_path` is what vLLM mixes into its own hash of each image, video and sound."""

    def __init__(self, model_path: str, background: Executor) -> None:
        self._hash_method = f"vLLM's hash under the path {digest(model_path, 8)}"
        self._background = background

    def describe(self, request: Any) -> Future[Prompt]:
        """Never blocks: media and embeddings, which can be large, are hashed by another thread."""
        features, embeds = request.mm_features, request.prompt_embeds
        adapter = request.lora_request and request.lora_request.lora_name
        named = [(item.identifier, item.mm_position.offset) for item in features]
        tag = hashlib.sha256(ascii((adapter, request.cache_salt, named)).encode())
        prompt = hashlib.sha256(ascii((request.cache_salt, request.prompt_is_token_ids)).encode())
        tokens = array("q", request.prompt_token_ids or ())
        media, data = self._known_media(request), list(map(data_of, features))
        places = _places(features)

        def finish() -> Prompt:
            values = b"" if embeds is None else embeds.float().contiguous().cpu().numpy()
            for each in (tag, prompt):
                each.update(tokens)
                each.update(values)
            if data and all(data):
                media["data"] = digest([places, list(map(hash_tensors, data))])
            contents = {"prompt": {"content": prompt.hexdigest()[:32]}, "media": media}
            return Prompt(tag.digest()[:16], contents)

        if features or embeds is not None:
            return self._background.submit(finish)
        done: Future[Prompt] = Future()
        done.set_result(finish())
        return done

    def _known_media(self, request: Any) -> dict[str, str]:
        """The digests of the media that need no look at their data."""
        features, media = request.mm_features, {}
        hashes = [item.mm_hash or "" for item in features]
        # Other hashes are a client's names, or count a server's requests.
        if features and all(each.startswith("content:") for each in hashes):
            media[self._hash_method] = digest([_places(features), hashes])
        if lacks_media(request):
            media["data"] = str(request.kv_transfer_params["remote_media"])[:64]
            isolate(request)  # as equal tokens may stand for other media
        return media if media or features else {"none": ""}


def isolate(request: Any) -> None:
    """From now on, no other request finds the blocks that vLLM caches of this one."""
    request.cache_salt = secrets.token_hex()
    request.block_hashes.clear()
    request.update_block_hashes()


def lacks_media(request: Any) -> bool:
    """Whether decode has only the tokens of a prompt with media, and so cannot compute it."""
    relayed = asks(request, "remote_media") and not asks(request, "do_remote_decode")
    return relayed and not request.mm_features


def _places(features: Any) -> list[tuple[str, int, int]]:
    return [(item.modality, item.mm_position.offset, item.mm_position.length) for item in features]


def data_of(feature: Any) -> dict[str, Any] | None:
    """The encoder's input, unless it is elsewhere: in another server, or in shared memory."""
    if feature.data is None or feature.is_metadata_only or "monotonic_id" in feature.data:
        return None
    return dict(feature.data.get_data())


def hash_tensors(data: Any) -> str:
    from vllm.multimodal.hasher import MultiModalHasher

    return str(MultiModalHasher.hash_kwargs("blake3", **data))
