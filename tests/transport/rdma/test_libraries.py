"""libibverbs and pyverbs: their layout, finding them, and doing without them."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import kvxfer
from kvxfer.cli.install_pyverbs import find_libibverbs, install_pyverbs
from kvxfer.transport.rdma.library import system_package
from tests.deploy.support import TOOLS

PACKAGE = Path(kvxfer.__file__).parent
needs_pyverbs = pytest.mark.skipif(not system_package(), reason="needs python3-pyverbs")


def python(code, executable=sys.executable, timeout=120):
    done = subprocess.run([executable, "-c", code], capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not Path("/usr/include/infiniband").exists(), reason="needs libibverbs-dev")
def test_the_mirrors_match_the_real_verbs_header():
    source = Path(__file__).with_name("abi.cc")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-iquote", PACKAGE / "native", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_with_no_nic_rdma_fails_at_the_start_without_loading_verbs(tmp_path):
    said = python(f"""
import pathlib, sys, kvxfer
from kvxfer.transport.rdma import ports
ports.SYSFS = pathlib.Path({str(tmp_path)!r})
cache = kvxfer.KVCache.allocate(kvxfer.CacheSpec(1, 1, 8, 4, "uint8"), 4)
try:
    kvxfer.Sender(cache, transport="rdma")
except kvxfer.SetupError as error:
    print(error)
assert "pyverbs" not in sys.modules and "libibverbs" not in open("/proc/self/maps").read()
""")
    assert "no RDMA device" in said


@needs_pyverbs
def test_the_distributions_pyverbs_is_found_and_leaves_logging_alone():
    python("""
import logging, sys
from kvxfer.transport.rdma.library import pyverbs
path = list(sys.path)
assert pyverbs().QP
assert (logging.root.handlers, logging.root.level, sys.path) == ([], logging.WARNING, path)
""")


INSTALL = f"""
import sys
sys.path += [{str(PACKAGE.parent)!r}, {sysconfig.get_path("platlib")!r}]
from kvxfer.cli.install_pyverbs import install_pyverbs
install_pyverbs()
"""


@needs_pyverbs
def test_install_pyverbs_links_the_distributions_into_a_new_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    for _ in range(2):
        assert str(system_package()) in python(INSTALL, tmp_path / "bin/python")
    python("import pyverbs.qp", tmp_path / "bin/python")


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.timeout(900)
def test_install_pyverbs_builds_for_python_3_14_against_the_hosts_library(tmp_path):
    subprocess.run([TOOLS / "python3.14", "-m", "venv", "--without-pip", tmp_path], check=True)
    assert f"pyverbs works: {tmp_path}" in python(INSTALL, tmp_path / "bin/python", timeout=800)
    maps = python(
        "import pyverbs.qp; print(open('/proc/self/maps').read())", tmp_path / "bin/python"
    )
    loaded = {word for word in maps.split() if "/libibverbs.so" in word}
    assert loaded == {str(find_libibverbs(Path("/usr")).resolve())}


@pytest.mark.slow
def test_the_system_calls_work_in_a_portable_python():
    code = f"""
import fcntl, os, sys
sys.path += [{str(PACKAGE.parent)!r}]
from kvxfer.util import linux
fd, seals = linux.sealable_memfd("pool"), linux.F_SEAL_SHRINK | linux.F_SEAL_GROW
fcntl.fcntl(fd, linux.F_ADD_SEALS, seals)
assert fcntl.fcntl(fd, linux.F_GET_SEALS) == seals and not os.get_inheritable(fd)
print(os.readlink(f"/proc/self/fd/{{linux.pidfd_open(os.getpid())}}"))
"""
    assert "pidfd" in python(code, TOOLS / "python3.14")


def test_a_prefix_needs_a_libibverbs(tmp_path):
    with pytest.raises(ValueError, match=f"no libibverbs under {tmp_path}"):
        install_pyverbs(rdma_core=tmp_path)
    (library := tmp_path / "lib/x86_64-linux-gnu/libibverbs.so.1").parent.mkdir(parents=True)
    library.touch()
    assert find_libibverbs(tmp_path) == library
