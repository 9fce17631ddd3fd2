"""The reference workload between two processes on one NIC, beside `ib_write_bw` on the same."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from typing import Any

from kvxfer.errors import SetupError
from kvxfer.transport.rdma.ports import Port

MESSAGE_BYTES = 16384
_LIMIT_SECONDS = 4
_TIMEOUT = 1800


def measure(port: Port, pattern: str, iterations: int) -> dict[str, Any]:
    """The limit is the mean of a run before and a run after, as a host's speed drifts."""
    before = write_bw(port)
    options = {"transport": "rdma", "device": "cpu", "nics": port.name, "pattern": pattern}
    options |= {"warmup-iters": "1", "benchmark-iters": str(iterations)}
    command = [sys.executable, "-m", "kvxfer", "loopback", "--json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_TIMEOUT)
    if done.returncode:
        raise SetupError(f"kvxfer loopback failed with status {done.returncode}")
    report, limit = json.loads(done.stdout), (before + write_bw(port)) / 2
    return {
        "pattern": pattern,
        "nic": port.name,
        "verified": report["verified"],
        "gb_per_s": report["gb_per_s"],
        "ib_write_bw_gb_per_s": limit,
        "ratio": report["gb_per_s"] / limit,
    }


def write_bw(port: Port) -> float:
    """Return perftest's GB/s."""
    if not shutil.which("ib_write_bw"):
        raise SetupError("the comparison needs ib_write_bw: install the perftest package")
    if not (gids := port.gids()):
        raise SetupError(f"{port.name} has {port.describe_gid()}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = free.getsockname()[1]
    command = ["ib_write_bw", "--report_gbits", "-F", "-d", port.device]
    command += [f"-i{port.number}", f"-x{gids[0].number}", f"-p{meeting}"]
    command += [f"-s{MESSAGE_BYTES}", f"-D{_LIMIT_SECONDS}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):  # until it listens
                time.sleep(0.1)
                done = subprocess.run(
                    [*command, "127.0.0.1"], capture_output=True, text=True, timeout=_TIMEOUT
                )
                if not done.returncode or server.poll() is not None:
                    break
        finally:
            server.kill()
    # Bytes, iterations, peak, mean, and millions of messages a second, which has the most digits.
    row = re.search(rf"^\s*{MESSAGE_BYTES}(?:\s+[\d.]+){{3}}\s+([\d.]+)", done.stdout, re.MULTILINE)
    if not row:
        raise SetupError(f"ib_write_bw failed: {done.stderr.strip()[-300:]}")
    return float(row[1]) * MESSAGE_BYTES / 1e3
