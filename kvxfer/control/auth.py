"""Shared secrets, as CURVE keys and proofs. docs/protocol.md has the reasoning."""

import hashlib
import hmac
import os
from collections.abc import Sequence
from pathlib import Path

import zmq
from zmq.utils import z85

Secret = str | bytes | Path | Sequence[str | bytes] | None

MIN_SECRET_BYTES = 16
# A CURVE listener has one key, but must serve either secret of a rotation. So its key is no
# secret; sessions are encrypted under fresh keys, and it proves itself by `Key.proof` instead.
_LISTENER_KEY = z85.encode(hashlib.sha256(b"kvxfer listener").digest())


class Key:
    """What is derived from one secret. The secret itself is not kept."""

    def __init__(self, secret: bytes) -> None:
        self._root = hashlib.pbkdf2_hmac("sha256", secret, b"kvxfer", 50_000)
        self._private = z85.encode(self.proof(b"dialer key", b""))
        self.public = zmq.curve_public(self._private)

    def proof(self, purpose: bytes, connection_id: bytes) -> bytes:
        return hmac.digest(self._root, purpose + b":" + connection_id, "sha256")

    def proves(self, purpose: bytes, connection_id: bytes, proof: object) -> bool:
        return isinstance(proof, bytes) and hmac.compare_digest(
            self.proof(purpose, connection_id), proof
        )

    def secure_dialer(self, socket: zmq.Socket[bytes]) -> None:
        socket.set(zmq.CURVE_SERVERKEY, zmq.curve_public(_LISTENER_KEY))
        socket.set(zmq.CURVE_PUBLICKEY, self.public)
        socket.set(zmq.CURVE_SECRETKEY, self._private)


def load_keys(secret: Secret) -> list[Key]:
    """Return the keys of up to two secrets: given, on the lines of a file, or in KVXFER_SECRET."""
    secrets: Sequence[object]
    if secret is None:
        secrets = _lines(os.environb.get(b"KVXFER_SECRET", b""))
    elif isinstance(secret, Path):
        try:
            secrets = _lines(secret.read_bytes()) or [b""]
        except OSError as error:
            raise ValueError(f"cannot read the secret file {secret}: {error.strerror}") from None
    else:
        secrets = secret if isinstance(secret, list | tuple) else [secret]
    if len(secrets) > 2:
        raise ValueError(f"at most two secrets are accepted at once, not {len(secrets)}")
    keys = []
    for each in secrets:
        raw = each.encode() if isinstance(each, str) else each
        if not isinstance(raw, bytes) or len(raw) < MIN_SECRET_BYTES:
            raise ValueError(
                f"a secret must be text or bytes, of at least {MIN_SECRET_BYTES} bytes"
            )
        keys.append(Key(raw))
    return keys


def secure_listener(socket: zmq.Socket[bytes]) -> None:
    socket.set(zmq.CURVE_SERVER, 1)
    socket.set(zmq.CURVE_SECRETKEY, _LISTENER_KEY)
    socket.set(zmq.ZAP_DOMAIN, b"kvxfer")


def answer_zap(request: list[bytes], keys: Sequence[Key]) -> list[bytes]:
    """Admit only a dialer whose key comes from one of our secrets, and name it by that key."""
    version, request_id, _domain, _address, _identity, mechanism, *credentials = request
    for key in keys if mechanism == b"CURVE" else ():
        if hmac.compare_digest(z85.decode(key.public), credentials[0]):
            return [version, request_id, b"200", b"", key.public, b""]
    return [version, request_id, b"400", b"", b"", b""]


def _lines(text: bytes) -> list[bytes]:
    lines = text.removeprefix(b"\xef\xbb\xbf").splitlines()
    return [line.strip() for line in lines if line.strip()]
