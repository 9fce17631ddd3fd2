"""libibverbs and pyverbs: their layout, finding them, and doing without them."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import kvxfer
from kvxfer.cli.install_pyverbs import find_rdma_core, install_pyverbs
from kvxfer.transport.rdma.library import system_package

PACKAGE = Path(kvxfer.__file__).parent
needs_pyverbs = pytest.mark.skipif(not system_package(), reason="needs python3-pyverbs")


def python(code, executable=sys.executable):
    done = subprocess.run([executable, "-c", code], capture_output=True, text=True, timeout=120)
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


@needs_pyverbs
def test_install_pyverbs_links_the_distributions_into_a_new_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    install = f"""
import sys
sys.path += [{str(PACKAGE.parent)!r}, {sysconfig.get_path("platlib")!r}]
from kvxfer.cli.install_pyverbs import install_pyverbs
install_pyverbs()
"""
    for _ in range(2):
        assert str(system_package()) in python(install, tmp_path / "bin/python")
    python("import pyverbs.qp", tmp_path / "bin/python")


def test_pyverbs_is_built_only_against_an_rdma_core_that_it_loads_with(tmp_path):
    folder = tmp_path / "lib/x86_64-linux-gnu"
    folder.mkdir(parents=True)
    (folder / "libibverbs.so.1.14.44.0").touch()
    with pytest.raises(ValueError, match=f"57 or 59 under {tmp_path}"):
        install_pyverbs(rdma_core=tmp_path)
    (folder / "libibverbs.so.1.15.59.0").touch()
    assert find_rdma_core(tmp_path) == (folder, 59)
