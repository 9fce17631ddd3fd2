"""Runs kvxfer's programs, and asks them over HTTP."""

import contextlib
import http.client
import socket
import subprocess
import sys

from tests.compatibility.waiting import PATIENCE

PYTHON = [sys.executable, "-P"]  # -P: children find the same kvxfer as we do
KVXFER = [*PYTHON, "-m", "kvxfer"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, route):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as web:
        web.request("GET", route)
        response = web.getresponse()
        return response.status, response.read().decode()


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    if result.returncode and not result.stdout:
        raise RuntimeError(f"{command} failed: {result.stderr}")
    return result.stdout
