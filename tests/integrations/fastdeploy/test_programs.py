"""Whole programs that find `rdma_comm` as their users' do, on PYTHONPATH."""

import importlib.util
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvxfer.integrations.fastdeploy import environment as variables
from kvxfer.settings import Network, TransferSettings
from tests.daemon.processes import ROOT, environment, report, run

PYTHON = [sys.executable]


@pytest.fixture(scope="module")
def folder():
    done = run("-m kvxfer.integrations.fastdeploy", command=PYTHON)
    assert done.returncode == 0, done.stderr
    return done.stdout.removesuffix("\n")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def test_the_folder_holds_one_module_which_is_found_nowhere_else(folder):
    assert {path.name for path in Path(folder).iterdir()} - {"__pycache__"} == {"rdma_comm.py"}
    done = run("-c", "import kvxfer.integrations.fastdeploy, rdma_comm", command=PYTHON)
    assert "No module named 'rdma_comm'" in done.stderr


def test_the_example(folder, port):
    done = run("examples/fastdeploy_write.py", port, command=PYTHON, env={"PYTHONPATH": folder})
    assert (done.stdout, done.stderr) == ("blocks 7, 3 and 9 arrived\n", "")


def test_the_manual_lists_every_variable():
    sources = "".join(path.read_text() for path in Path(variables.__file__).parent.glob("*.py"))
    read = {word for word in sources.split('"') if word.startswith(("KVCACHE_", "KVXFER_"))}
    read |= {*variables.variables(Network), *variables.variables(TransferSettings)}
    manual = (ROOT / "docs" / "fastdeploy.md").read_text()
    assert len(read) > 10 and {name for name in read if f"`{name}`" not in manual} == set()


@pytest.mark.slow
def test_the_benchmark():
    line = "-m kvxfer.bench.fastdeploy --device cpu --warmup-iters 0 --benchmark-iters 1"
    found = report(line, command=PYTHON)
    assert (found["transport"], found["bytes"], found["verified"]) == ("shm", 519_700_480, True)
    assert found["call"]["samples"] == 244 and found["limit"]["gb_per_s"] > 0


@pytest.mark.slow
def test_paddle_tensors(folder, port):
    if not importlib.util.find_spec("paddle"):
        pytest.skip("needs paddlepaddle: `scripts/install-test-tools` installs it")
    program, env = Path(__file__).with_name("paddle_program.py"), {"PYTHONPATH": folder}
    with subprocess.Popen(
        [*PYTHON, program, "decode", str(port)],
        env=environment(**env),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as decode:
        try:
            assert "ready\n" in iter(decode.stdout.readline, "")
            prefill = run("", program, "prefill", port, command=PYTHON, env=env)
            assert prefill.returncode == 0, prefill.stderr
            assert decode.communicate(timeout=60)[0] == "done\n"
            assert decode.returncode == 0
        finally:
            decode.kill()
