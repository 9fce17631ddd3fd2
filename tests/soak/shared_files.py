"""The files that the workers share: the secret, and the addresses behind their names."""

import os
import secrets
import socket
from pathlib import Path
from typing import NamedTuple

DOMAIN = ".soak.test"


class SharedFiles(NamedTuple):
    folder: Path

    @property
    def secret_file(self):
        return self.folder / "secret"

    def set_secrets(self, *lines):
        self._write(self.secret_file, "\n".join(["# The first one dials.", *lines]))

    def rotation(self):
        """Return what the secret file lists after each step of a rotation."""
        old, new = self.secret_file.read_text().splitlines()[1], secrets.token_hex(16)
        return [(old, new), (new, old), (new,)]

    def set_host(self, name, ip):
        self._write(self.folder / f"{name}{DOMAIN}", ip)

    def become_the_resolver(self):
        """From now on this process finds names here, and asks no name server."""
        real = socket.getaddrinfo

        def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
            if host.endswith(DOMAIN):
                host = (self.folder / host).read_text()
            return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

        socket.getaddrinfo = getaddrinfo

    def _write(self, path, text):
        (new := self.folder / "new").write_text(text)
        os.replace(new, path)
