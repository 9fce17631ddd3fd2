"""Shared secrets, as CURVE keys and proofs. docs/protocol.md has the reasoning."""

import hashlib
import hmac
import logging
import os
import re
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from kvxfer.util.logs import Shielded

Secret = str | bytes | Path | Sequence[str | bytes] | None

log = Shielded(logging.getLogger("kvxfer"))
MIN_SECRET_BYTES = 16
SETTLE_SECONDS = 1.0
"""A secret file that has changed since this long ago may be half written."""
_MAX_FILE_BYTES = 1 << 20
# A CURVE listener has one key, but must serve either secret of a rotation. So its key is no
# secret; sessions are encrypted under fresh keys, and it proves itself by `Key.proof` instead.
_LISTENER_KEY = z85.encode(hashlib.sha256(b"kvxfer listener").digest())
_POLL_SECONDS = 1.0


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


class SecretFile(Sequence[Key]):
    """The keys that a file holds now: each use reads it again. It is never empty.

    A new secret counts at once, and a removed one until the file has settled. While the file is
    missing or wrong, its last secrets stay. Raises ValueError if it is so at the start.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # not resolved, as Kubernetes swaps a symbolic link
        self._lock = threading.Lock()
        self._problem = ""
        self._text = self._read()[0]
        self._seen_at = time.monotonic()
        self._listed = self._settled = self._keys_in(self._text)
        self._is_live = os.path.isfile(path)  # a pipe can be read only once
        if self._is_live:
            _watcher.add(self)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.current())

    def __iter__(self) -> Iterator[Key]:
        return iter(self.current())

    def __getitem__(self, index: Any) -> Any:
        return self.current()[index]

    def current(self, *, complete: bool = False) -> list[Key]:
        """Read the file. With `complete`, the caller knows that nobody is still writing it."""
        if not self._is_live:
            return self._settled
        with self._lock:
            before, reported = self._settled, self._problem
            try:
                self._refresh(complete)
                problem = ""
            except ValueError as error:
                problem = str(error)
            after, self._problem = self._settled, problem
            # A lone comment's secret may be yet to come.
            doubtful = _secrets_in(self._text)[0].startswith(b"#")
            keys = after if doubtful else _union(after, self._listed)
        if problem and (complete or problem != reported):
            log.warning("%s. The secrets that it last had stay in use.", problem)
        elif after is not before and len(_union(before, after)) == len(before) + len(after):
            log.warning(
                "the secret in %s was replaced in one step, so new connections with peers that"
                " still have the old one are refused. To rotate it, first list both.",
                self.path,
            )
        elif after is not before or complete:
            log.info("read %s again: it has %d secret(s)", self.path, len(after))
        return keys

    def _refresh(self, complete: bool) -> None:
        text, age = self._read()
        if text != self._text:
            self._listed, self._text, self._seen_at = self._keys_in(text), text, time.monotonic()
        # By our own clock too, as a file server's may be ahead.
        if complete or max(age, time.monotonic() - self._seen_at) >= SETTLE_SECONDS:
            self._settled = self._listed

    def _read(self) -> tuple[bytes, float]:
        """Return the file's text, and the seconds since it was written."""
        try:
            with self.path.open("rb") as file:
                text = file.read(_MAX_FILE_BYTES)
                return text, time.time() - os.fstat(file.fileno()).st_mtime
        except OSError as error:
            why = error.strerror
            raise ValueError(f"cannot read the secret file {self.path}: {why}") from None

    def _keys_in(self, text: bytes) -> list[Key]:
        try:
            return _keys_of(_secrets_in(text) or [b""])
        except ValueError as error:
            raise ValueError(f"the secret file {self.path} is wrong: {error}") from None


class _Watcher:
    """Reads the secret files that are in use, so that a change is seen before a peer needs it."""

    def __init__(self) -> None:
        self.forget_all()

    def forget_all(self) -> None:
        self._lock = threading.Lock()
        self._files: weakref.WeakSet[SecretFile] = weakref.WeakSet()
        self._thread: threading.Thread | None = None

    def add(self, file: SecretFile) -> None:
        with self._lock:
            self._files.add(file)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="kvxfer-secret", daemon=True)
                self._thread.start()

    def read_all(self, *, complete: bool = False) -> None:
        with self._lock:
            files = list(self._files)
        for file in files:
            if complete or os.path.exists(file.path):  # it may have gone with a closed endpoint
                file.current(complete=complete)

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.read_all()
            with self._lock:
                if not self._files:
                    self._thread = None
                    return


_watcher = _Watcher()
os.register_at_fork(after_in_child=_watcher.forget_all)


def load_keys(secret: Secret) -> Sequence[Key]:
    """Return the keys of up to two secrets: given, on the lines of a file, or in KVXFER_SECRET.

    Without any of these, the file is the one that KVXFER_SECRET_FILE names.
    A file's keys follow the file, so take a `list` of them wherever they must hold still.
    """
    if isinstance(secret, Path):
        return SecretFile(secret)
    secrets: Sequence[object]
    if secret is None:
        text = os.environb.get(b"KVXFER_SECRET", b"")
        if not text.strip() and (name := os.environ.get("KVXFER_SECRET_FILE", "").strip()):
            return SecretFile(Path(name).expanduser())
        secrets = _secrets_in(text) or ([b""] if text.strip() else [])
    else:
        secrets = secret if isinstance(secret, list | tuple) else [secret]
    if any(map(_is_like_a_path, secrets)):
        given, instead = "`secret`", "`secret_file`"
        if secret is None:
            given, instead = "KVXFER_SECRET", "KVXFER_SECRET_FILE"
        warnings.warn(
            f"{given} looks like a path, but is taken as the secret itself: use {instead}",
            stacklevel=2,
        )
    return _keys_of(secrets)


def reread_files() -> None:
    """Take every secret file of this process as it now stands, and log what it has."""
    _watcher.read_all(complete=True)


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


def _keys_of(secrets: Sequence[object]) -> list[Key]:
    if len(secrets) > 2:
        raise ValueError(f"at most two secrets are accepted at once, not {len(secrets)}")
    texts = [each.encode() if isinstance(each, str) else each for each in secrets]
    good = [each for each in texts if isinstance(each, bytes) and len(each) >= MIN_SECRET_BYTES]
    if len(good) < len(texts):
        raise ValueError(f"a secret must be text or bytes, of at least {MIN_SECRET_BYTES} bytes")
    return [Key(each) for each in good]


def _union(first: list[Key], second: list[Key]) -> list[Key]:
    return list({key.public: key for key in first + second}.values())


def _secrets_in(text: bytes) -> list[bytes]:
    """The lines that are not comments. An only line is a secret, which may well start with #."""
    lines = [line.strip() for line in text.removeprefix(b"\xef\xbb\xbf").splitlines()]
    lines = [line for line in lines if line]
    return lines if len(lines) == 1 else [line for line in lines if not line.startswith(b"#")]


def _is_like_a_path(secret: object) -> bool:
    if not isinstance(secret, str | bytes):
        return False
    text = os.fsdecode(secret)
    # One base64 secret in 64 starts with a slash, but hardly any of those lacks a capital letter.
    shaped = re.fullmatch(r"(~|\.\.?)/[\w./@-]+|/[a-z\d_/]+|/[\w/]*[.@-][\w./@-]*", text)
    return bool(shaped) or os.path.isfile(text)
